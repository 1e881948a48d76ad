"""`intellect-sim run`: a swarm of real processes on loopback. Start with `run.py`."""
