"""The read-only page on a run. Start with `dashboard.py`, which gathers what it shows."""
