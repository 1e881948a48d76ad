"""What any daemon stands on: its home, children, log, status, monitor, files and hardware.

Start with `home.py` and `child.py`.
"""
