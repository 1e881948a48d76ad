"""Discovery through libp2p's Kademlia DHT. No other package imports libp2p or trio.

Start with `client.py`. `runs.py` finds a run, and `presence.py` finds its peers.
"""
