"""The user's own copy of a run's base model, from which policy 0 is made without a download.

Start with `model.py`.
"""
