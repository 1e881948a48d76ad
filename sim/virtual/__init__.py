"""`intellect-sim plan`: the real worker, validator and trainer on a virtual clock.

Only the model, the signatures and the lines are simulated. Start with `spec.py`, then `world.py`.
`faults.py` uses the same world to look for bugs.
"""
