"""Links: the connections over which a node serves although nobody can dial it.

Start with `meetings.py`, which makes one through `punching.py` or `doors.py`, and then `link.py`.
"""
