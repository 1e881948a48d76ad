"""Generation in plain torch. Start with `engine.py`, then `decoder.py`.

`paged.py` decodes a model that takes our attention, and `library.py` any other.
`suspended.py` keeps the episodes that wait for an observation.
"""
