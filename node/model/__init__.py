"""What a model's folder means, which is what it means to transformers.

Open `settings.py` first. `tensors.py` reads the files, and `conversions.py` relates what they store
to what a model's modules hold.
"""
