"""The owner's end of the network: members' RPCs, relays, and the owner's own commands.

Start with `owner.py`, which has the handler for each kind of RPC.
"""
