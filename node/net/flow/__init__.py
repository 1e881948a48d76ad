"""Bytes on their way: when a transfer has stalled, and how much memory transfers may hold.

Start with `progress.py`.
"""
