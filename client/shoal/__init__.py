"""The Python client for a Shoal server. Only the names in `__all__` are public."""

from shoal._client import AsyncClient, Client
from shoal._errors import (
    AuthenticationError,
    DeadlineError,
    GenerationError,
    InvalidRequestError,
    OverloadedError,
    ShoalError,
    UnavailableError,
)
from shoal._requests import Parameters, Prompt, Request
from shoal._responses import Chunk, Response, ServerInfo, Token, ToolCall

__all__ = [
    "AsyncClient",
    "AuthenticationError",
    "Chunk",
    "Client",
    "DeadlineError",
    "GenerationError",
    "InvalidRequestError",
    "OverloadedError",
    "Parameters",
    "Prompt",
    "Request",
    "Response",
    "ServerInfo",
    "ShoalError",
    "Token",
    "ToolCall",
    "UnavailableError",
]
