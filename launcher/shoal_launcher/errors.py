"""The one way in which a command gives up."""


class LaunchError(Exception):
    """The server cannot start or go on, for a reason that one line explains."""
