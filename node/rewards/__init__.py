"""Rewards: the built-in graders, and users' reward functions.

A run only names them, so no code ever runs that is not installed on the node. Start with
`rewards.py`, which adds up what `grading.py` and `pool.py` give.
"""
