"""`shoal bench`: load for OpenAI-style servers, and the figures that come of it."""


class BenchError(Exception):
    """A measurement cannot be made or trusted, for a reason that the message explains."""
