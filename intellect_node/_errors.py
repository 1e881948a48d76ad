"""The one error of the Python interface."""


class Error(Exception):
    """A mistake in the arguments, or a failure. Its text is what the command would print."""
