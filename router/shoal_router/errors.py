"""The ways in which a request, or the router itself, can fail."""


class RouterError(Exception):
    """The router cannot start or go on, for a reason that one line explains."""


class RequestError(Exception):
    """Ends one request. Each API maps the class to a status; `error_type` is TGI's name for it."""

    error_type = "generation"


class InvalidRequest(RequestError):
    error_type = "validation"


class Overloaded(RequestError):
    error_type = "overloaded"


class GenerationFailed(RequestError):
    """This request alone went wrong, after it was admitted."""


class Unavailable(RequestError):
    """A shard has failed, or the server is stopping."""
