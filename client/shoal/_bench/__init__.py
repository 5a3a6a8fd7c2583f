"""`shoal bench`: generates load for OpenAI-style servers, and measures their speed."""


class BenchError(Exception):
    """A measurement cannot be made or trusted, for a reason that the message explains."""
