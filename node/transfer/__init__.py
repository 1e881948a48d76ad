"""Checkpoints on disk and on the wire."""
