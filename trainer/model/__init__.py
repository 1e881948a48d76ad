"""The run's model as files: the one that it starts from, and the folder of each policy.

Start with `starting_model.py`, then `policy_files.py`.
"""
