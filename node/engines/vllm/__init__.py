"""Generation with vLLM, which is imported only when it starts. Open `engine` first.

`launch` decides whether vLLM can run a model, and in how much memory. Inside vLLM's workers,
`worker` hooks `steering` into the model runner, and that adds the seeded draws and the proofs.
"""
