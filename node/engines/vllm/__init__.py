"""Generation with vLLM, which is imported only when it starts. Start with `engine.py`.

`launch.py` decides whether vLLM can run a model, and in how much memory. Inside vLLM's workers,
`worker.py` hooks `logits.py` into the model runner, which adds the seeded draws and the proofs.
"""
