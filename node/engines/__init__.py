"""Ways to run a model. Start with `interface.py`, then `torch_engine.py`.

`replay.py` is the prefill that a validator makes.
"""
