"""Discovery through libp2p's Kademlia DHT. Only this and `node.nat` import libp2p and trio.

Start with `client.py`. `runs.py` finds a run, and `presence.py` finds its peers.
"""
