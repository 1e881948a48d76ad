"""What outlives the trainer: the run's folder, its database, and evidence.

Start with `results.py`.
"""
