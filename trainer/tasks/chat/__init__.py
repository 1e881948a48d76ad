"""Learns a model's format from its chat template, by rendering made-up conversations.

Start with `format.py`. `template.py` renders, `thinking.py`, `calls.py` and `framing.py` read the
result, and `probe.py` tests all three.
"""
