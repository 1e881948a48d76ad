"""Environments of the library verifiers, run within one process.

The environment's own `run`, tools and rewards are called. Only the agent is ours: it stands for the
library's `null` harness, with no runtime, tunnel or client, which would reach for cloud services.
"""
