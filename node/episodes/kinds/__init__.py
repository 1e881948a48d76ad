"""The kinds of environment. Each is a `Kind` of `game.py`, and runs only in a host's process."""
