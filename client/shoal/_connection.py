"""How a client reaches its server, and what a failed call means."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import grpc

from shoal._errors import (
    AuthenticationError,
    DeadlineError,
    GenerationError,
    InvalidRequestError,
    OverloadedError,
    ShoalError,
    UnavailableError,
)

DEFAULT_ADDRESS = "127.0.0.1:3001"
# A server is dead once it has ignored a connection attempt or a ping for twice this long.
# gRPC answers pings outside Python, so a busy server is never mistaken for a dead one.
PING_INTERVAL_MS = 5_000

_ERRORS: dict[grpc.StatusCode, type[ShoalError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidRequestError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: OverloadedError,
    grpc.StatusCode.INTERNAL: GenerationError,
    grpc.StatusCode.UNAUTHENTICATED: AuthenticationError,
    grpc.StatusCode.PERMISSION_DENIED: AuthenticationError,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineError,
    grpc.StatusCode.UNAVAILABLE: UnavailableError,
    grpc.StatusCode.CANCELLED: UnavailableError,
}


class Connection:
    """The settings that the two clients share."""

    def __init__(
        self,
        address: str | None = None,
        *,
        api_key: str | None = None,
        tls: bool | str | os.PathLike[str] = False,
        timeout: float | None = None,
    ) -> None:
        """Nothing is sent before the first call.

        address: HOST:PORT of the server's gRPC port. Default: $SHOAL_SERVER, or 127.0.0.1:3001.
        api_key: the server's `--api-key`. Default: $SHOAL_API_KEY.
        tls: True to trust the public authorities, or the path of a PEM file to trust.
        timeout: seconds allowed for each request, waiting included.
        """
        self._address = address or os.environ.get("SHOAL_SERVER") or DEFAULT_ADDRESS
        port = re.fullmatch(r"(?:[^/:\s]+|\[[^/\s]+\]):([0-9]{1,5})", self._address)
        if not port or not 0 < int(port[1]) < 65536:
            raise ValueError(
                f"the server's address is {self._address!r}: it must be HOST:PORT with no scheme, "
                f"like {DEFAULT_ADDRESS}, and name the gRPC port"
            )
        api_key = api_key or os.environ.get("SHOAL_API_KEY")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise ValueError("the API key must be printable ASCII, with no line break")
        self._call_options: dict[str, Any] = {
            "metadata": (("authorization", f"Bearer {api_key}"),) if api_key else (),
            "timeout": timeout,
        }
        self._credentials = None
        if tls:
            roots = None if tls is True else Path(tls).read_bytes()
            self._credentials = grpc.ssl_channel_credentials(roots)

    def _open_channel(self, api: ModuleType) -> Any:
        """`api` is grpc or grpc.aio."""
        loopback = re.match(r"(localhost|127(\.\d+){3}|\[::1\]):", self._address)
        options = {
            "grpc.keepalive_time_ms": PING_INTERVAL_MS,
            "grpc.keepalive_timeout_ms": 2 * PING_INTERVAL_MS,
            "grpc.http2.ping_timeout_ms": 2 * PING_INTERVAL_MS,
            "grpc.http2.max_pings_without_data": 0,
            # Despite its name, this is how long one attempt to connect may take.
            "grpc.min_reconnect_backoff_ms": 2 * PING_INTERVAL_MS,
            "grpc.max_reconnect_backoff_ms": 1_000,
            # A new client must not inherit another's failed connection.
            "grpc.use_local_subchannel_pool": 1,
            "grpc.max_receive_message_length": -1,
            "grpc.enable_http_proxy": int(not loopback),
        }.items()
        target = f"dns:///{self._address}"
        if self._credentials is None:
            return api.insecure_channel(target, list(options))
        return api.secure_channel(target, self._credentials, list(options))

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise self._translate(error.code(), error.details() or "") from None

    def _translate(self, code: grpc.StatusCode, details: str) -> ShoalError:
        kind = _ERRORS.get(code)
        # gRPC reports faults of its own under codes that Shoal uses for other things.
        if "RST_STREAM" in details or "Stream removed" in details:
            kind = UnavailableError if kind in (GenerationError, None) else kind
        if kind is OverloadedError and "message larger than max" in details:
            return InvalidRequestError(f"the request exceeds the server's payload limit: {details}")
        if kind is UnavailableError and "failed to connect" in details:
            return UnavailableError(
                f"cannot connect to {self._address}. Check that the server is ready, that this is "
                "its gRPC port (by default the HTTP port plus one), and that TLS is on at both "
                f"ends or neither. ({details.rpartition('last error: ')[2]})"
            )
        if kind is UnavailableError:
            return UnavailableError(f"the server at {self._address} is unavailable: {details}")
        if kind is None:
            return ShoalError(f"the server at {self._address} answered {code.name}: {details}")
        return kind(details)
