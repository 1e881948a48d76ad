"""The read-only page on a run. Start with `board.py`, which gathers what it shows."""
