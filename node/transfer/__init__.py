"""Checkpoints on disk and on the wire.

Start with `checkpoints.py`, which follows a `plan.py` through `download.py` and `rebuild.py`.
"""
