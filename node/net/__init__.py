"""HTTPS between the nodes of a run: peers, limits, the head, and calls through relays.

Start with `server.py`, which has the routes, and `calls.py`.
"""
