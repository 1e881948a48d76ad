"""What a command shows: results, the log, and progress. Start with `output.py`."""
