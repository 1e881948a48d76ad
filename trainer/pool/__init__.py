"""The run's members, their trust, the owner's commands and the ledger, with no I/O.

Start with `members.py`.
"""
