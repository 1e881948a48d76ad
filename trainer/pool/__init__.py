"""The run's members, their trust, the owner's orders and the ledger, with no I/O.

Start with `members.py`.
"""
