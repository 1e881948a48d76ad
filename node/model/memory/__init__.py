"""A model within a device's memory.

`footprint.py` works out what a model takes from its shapes. `needs.py` applies that to generating
and validating, and `training.py` to a learner. `budget.py` says what there is, and `stream.py` runs
a model that does not fit.
"""
