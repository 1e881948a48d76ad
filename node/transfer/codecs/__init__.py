"""Lossless codecs for one shard. Start with `shard.py`, which chooses between them."""
