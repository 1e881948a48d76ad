"""The parts of the torch engine. Start with `decoder.py`.

`paged.py` decodes a model that takes our attention, and `library.py` any other.
`pauses.py` keeps the episodes that wait for an observation.
"""
