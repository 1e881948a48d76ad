"""A group's way from its slot to a batch, with no I/O.

Start with `pipeline.py`, then follow `sharing/`, `intake.py`, `jobs.py`, `review.py`, `batches.py`.
"""
