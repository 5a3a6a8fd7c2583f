"""The Python client for a Shoal server. Only the names in `__all__` are public."""

from shoal._client.clients import AsyncClient, Client
from shoal._client.serving import ServerClient, serve
from shoal._errors import (
    AuthenticationError,
    DeadlineError,
    GenerationError,
    InvalidRequestError,
    OverloadedError,
    ParseError,
    ShoalError,
    StartError,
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
    "ParseError",
    "Prompt",
    "Request",
    "Response",
    "ServerClient",
    "ServerInfo",
    "ShoalError",
    "StartError",
    "Token",
    "ToolCall",
    "UnavailableError",
    "serve",
]
