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


def shown(value: object) -> str:
    """A client's value, short and escaped, for an error message."""
    if isinstance(value, int) and value.bit_length() > 128:
        return f"a number of {value.bit_length()} bits"
    text = repr(value[:81] if isinstance(value, str) else value)
    return text if len(text) <= 80 else text[:77] + "..."
