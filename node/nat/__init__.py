"""NAT traversal: whether peers can dial this node, and links to and from those that cannot.

Start with `traversal.py`, which puts a node's parts together. `monitor.py` keeps testing whether it
is reachable, and `hole_puncher.py` makes the links. `services.py` has what a DHT server offers.
"""
