"""What the learner raises for its daemon, which cannot import torch."""

from node.errors import UserError


class Wrecked(UserError):
    """Training has ruined the weights. They are neither saved nor published."""


class OutOfMemory(UserError):
    """A step did not fit the device. The learner is as it was before, so it can be saved."""
