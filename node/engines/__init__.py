"""Ways to generate with a model. Start with `interface.py`, then `torch/engine.py`.

`choice.py` picks between `torch/` and `vllm/`. `replay.py` is the prefill that a validator makes.
"""
