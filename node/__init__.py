"""The intellect-node daemon, and the protocol that the trainer and the bootstrap share with it."""

__version__ = "0.1.0"
