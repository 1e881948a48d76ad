"""Version 1 of the graders, for runs that name no other. Its results must never change.

A trainer of the first release slashes a node that claims more than these give, faults and all.
"""
