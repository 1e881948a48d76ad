"""Who is in the run, how far each is trusted, and the ledger. Start with `members.py`."""
