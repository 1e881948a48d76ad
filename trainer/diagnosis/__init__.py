"""Why a run is slow or stuck. Start with `diagnoser.py`, which puts the causes in order.

`bulletin.py` holds the one diagnosis that the terminal, the page, `status` and Python all show.
"""
