"""What runs in a daemon's compute process, where engines, proofs and graders meet.

Start with `launch.py`, then `generator.py` and `checker.py`.
"""
