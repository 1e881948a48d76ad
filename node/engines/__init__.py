"""Ways to run a model. Start with `interface.py`, then `torch_engine.py`.

`model.py` builds a model, and `replay.py` is the prefill that a validator makes.
"""
