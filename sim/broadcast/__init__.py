"""A broadcast on a virtual clock, by the production code that chooses shards and peers.

Start with `forecast.py`.
"""
