"""The owner's end of the network: members' calls, relays, and the control API.

Start with `desk.py`, which builds the rest.
"""
