"""Running a model within a device's memory. Start with `fitting.py`, then `stream.py`.

`footprint.py` says what a model needs, and `budget.py` what there is.
"""
