"""The graders. A run names one, and only code that is installed on the node ever runs.

Start with `grading.py`.
"""
