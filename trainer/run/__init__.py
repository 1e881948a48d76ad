"""Prepares a run: which one a config means, its tasks and its recipe. Start with `prepare.py`."""
