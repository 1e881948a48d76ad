"""HTTPS between the nodes of a run: peers, limits, the head, and RPCs through relays.

Start with `server.py`, which has the routes, and `rpc.py`. `peers.py` has whom a node knows, and
`hedging.py` how it asks several of them for one thing.
"""
