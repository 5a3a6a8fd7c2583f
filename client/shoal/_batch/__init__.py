"""`shoal batch`: a file of prompts in, a resumable file of answers out."""


class BatchError(Exception):
    """The job cannot start or go on, for a reason that the message explains."""
