"""A broadcast on a virtual clock, by the production code that downloads and serves pieces.

Start with `forecast.py`. Only the links, the bytes and the store are simulated.
"""
