"""A model's folder, read as transformers reads it, and the passes through the model.

Start with `loading.py`. `settings.py` reads the config and `tensors.py` the weights' files, and
`conversions.py` relates what they store to what a model's modules hold. `adapters.py` puts LoRA
beside the layers, and `int4.py` holds them in 4 bits. `prefill.py` is the pass that validating and
training share.
"""
