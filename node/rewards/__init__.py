"""Reward functions. A run names one; only code that is installed on the node ever runs."""
