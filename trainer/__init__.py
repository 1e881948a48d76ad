"""The run's owner: tasks, the pool, GRPO, and the publishing of each policy.

Start with `loop.py`. `daemon.py` builds the parts.
"""
