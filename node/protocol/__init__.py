"""Signed records and their limits: data and cryptography, no I/O."""
