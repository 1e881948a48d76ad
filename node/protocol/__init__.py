"""Signed records and their limits: data and cryptography, with no I/O.

Start with `envelope.py`, then `run.py` and `pool.py`.
"""
