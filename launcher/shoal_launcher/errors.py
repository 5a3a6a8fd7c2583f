"""The error that ends a command with a one-line message and no traceback."""


class LaunchError(Exception):
    """The server cannot start or keep running. The message is shown to the user as it is."""
