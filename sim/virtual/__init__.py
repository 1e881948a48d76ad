"""`intellect-sim plan`: the trainer's own pool on a virtual clock, with machines as rates.

Start with `spec.py`, then `world.py`. `faults.py` uses the same world to look for bugs.
"""
