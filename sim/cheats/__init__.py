"""Dishonest workers and validators. Start with `launch.py`, which names them."""
