"""Runs a private server on loopback for the duration of a `with` block."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from queue import SimpleQueue

from shoal_launcher.errors import LaunchError
from shoal_launcher.processes.child import Child, ChildEvent, shoal_command

FREE_LOOPBACK_PORTS = ("--hostname", "127.0.0.1", "--port", "0", "--grpc-port", "0")
# Not inherited, because the caller connects to the private server with no key and no TLS.
PUBLIC_SERVER_VARIABLES = ("API_KEY", "SHOAL_TLS_CERT", "SHOAL_TLS_KEY")


@dataclass(frozen=True)
class Addresses:
    http: str  # http://127.0.0.1:PORT
    grpc: str  # 127.0.0.1:PORT


@contextlib.contextmanager
def local_server(arguments: Sequence[str]) -> Iterator[Addresses]:
    """Runs `shoal serve ARGUMENTS` on free loopback ports, with its warnings on stderr.

    Raises LaunchError if it cannot start. It stops when the block ends or this process dies.
    """
    command = [*shoal_command(), "serve", "-g", "0", *arguments, *FREE_LOOPBACK_PORTS]
    environ = {k: v for k, v in os.environ.items() if k not in PUBLIC_SERVER_VARIABLES}
    events: SimpleQueue[ChildEvent] = SimpleQueue()
    server = Child(command, {"LOG_LEVEL": "warning", **environ}, events, stdout=sys.__stderr__)
    try:
        event = events.get()
        if event.kind != "ready":
            raise LaunchError(server.reason or f"the server {server.ending()}")
        yield Addresses(
            http=f"http://127.0.0.1:{event.details['http_port']}",
            grpc=f"127.0.0.1:{event.details['grpc_port']}",
        )
    finally:
        server.send_signal(signal.SIGTERM)
        if not server.wait(timeout=15):
            server.send_signal(signal.SIGKILL)
