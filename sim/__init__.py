"""Swarms on one machine, real or on a virtual clock. Cheating lives here, and nowhere else.

Start with `cli.py`.
"""
