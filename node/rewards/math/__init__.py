"""The math grader. `extraction.py` finds the answer in a completion, and `checker.py` judges it."""
