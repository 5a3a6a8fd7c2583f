"""The errors that the client raises."""

from collections.abc import Iterator
from contextlib import contextmanager

NOT_UNICODE = "the text is not valid Unicode: it has undecodable bytes or a lone surrogate"


class ShoalError(Exception):
    """The base of every error that a call can raise."""


class InvalidRequestError(ShoalError, ValueError):
    """The request is wrong, and would fail again."""


class GenerationError(ShoalError):
    """The server accepted this request and then failed it. Other requests are not affected."""


class OverloadedError(ShoalError):
    """The server is full. Try again later."""


class UnavailableError(ShoalError, ConnectionError):
    """The server cannot be reached, is stopping, or has lost a shard."""


class FailoverError(UnavailableError):
    """A stream was cut, and the replicas that are left would not have given the same answer."""


class AuthenticationError(ShoalError):
    """The API key is missing or wrong."""


class ParseError(ShoalError, ValueError):
    """The answer is not the JSON that was asked for: it was cut short, or the class refuses it."""


class StartError(ShoalError):
    """`serve` could not start its server."""


class DeadlineError(ShoalError, TimeoutError):
    """The client's `timeout` ran out. The server has dropped the request."""


@contextmanager
def refusing(rule: str) -> Iterator[None]:
    """Around code that puts a caller's values into a message, which checks their types."""
    try:
        yield
    except InvalidRequestError:
        raise
    except UnicodeError:
        raise InvalidRequestError(NOT_UNICODE) from None
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise InvalidRequestError(f"{rule}: {error}") from None
