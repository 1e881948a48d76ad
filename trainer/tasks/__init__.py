"""From users' files to pages of tasks as token ids. Start with `prepare.py`."""
