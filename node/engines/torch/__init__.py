"""Generation in plain torch. Start with `engine.py`, then `decoder.py`.

A model that takes our attention is decoded by `cuda.py` on an NVIDIA GPU, and by `paged.py`
elsewhere. Both build on `rows.py`. `library.py` decodes any other model. `suspended.py` keeps the
episodes that wait for an observation.
"""
