"""The read-only page on a run: what it shows, and the files that it is made of."""
