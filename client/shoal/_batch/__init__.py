"""`shoal batch`: answers a file of prompts, and writes the answers so that a job can resume."""


class BatchError(Exception):
    """The job cannot start or continue, for a reason that the message explains."""
