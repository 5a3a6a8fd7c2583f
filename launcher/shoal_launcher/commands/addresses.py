"""Asks a server's HTTP port for its gRPC port, so that either address leads a user to it."""

import json
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

from shoal_launcher.settings.ports import with_port

_TIMEOUT_SECONDS = 3
_MAX_BYTES = 2**20


def grpc_address_behind(url: str, tls_ca: Path | None) -> str | None:
    """HOST:PORT, or None if no Shoal server answers at the URL. No API key is sent."""
    import http.client
    import ssl

    try:
        parts = urlsplit(url)
        if parts.scheme == "https":
            context = ssl.create_default_context(cafile=tls_ca)
            connection: http.client.HTTPConnection = http.client.HTTPSConnection(
                parts.netloc, timeout=_TIMEOUT_SECONDS, context=context
            )
        else:
            connection = http.client.HTTPConnection(parts.netloc, timeout=_TIMEOUT_SECONDS)
        with closing(connection):
            connection.request("GET", "/status")  # /info may load a model, and need the key
            port = int(json.loads(connection.getresponse().read(_MAX_BYTES))["grpc_port"])
    except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError):
        return None
    return with_port(parts.hostname or "", port)
