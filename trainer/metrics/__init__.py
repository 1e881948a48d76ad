"""What the trainer measures and tells its owner. Start with `events.py`."""
