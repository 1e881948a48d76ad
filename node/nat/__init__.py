"""A daemon's line: whether peers can dial it, what stands in the way, and when that changes.

Start with `probe.py`, which tests it, and `watch.py`, which does so again when it is called for.
"""
