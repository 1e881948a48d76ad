"""Whom a member asks, when any relay may be deaf: for its calls, and for the run's head.

Start with `ranking.py`.
"""
