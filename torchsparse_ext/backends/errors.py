"""How a backend declines."""


class Unsupported(Exception):
    """A backend has the op but cannot run it here; the message says why.

    The automatic choice moves on to the next backend. One that was asked for by name fails.
    """
