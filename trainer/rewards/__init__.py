"""Grading on the owner's own machine. Start with `scorer.py`."""
