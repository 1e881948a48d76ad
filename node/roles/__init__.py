"""What a node does in a run, and the choice among those things.

Start with `supervisor.py`, then `inference.py`.
"""
