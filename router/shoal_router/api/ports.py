"""Claims a port at start, long before anything is ready to answer on it."""

import errno
import socket
import sys

from shoal_router.errors import RouterError

_PROBE_AFTER_SECONDS = 60
UNACKNOWLEDGED_SECONDS = 300


class Port:
    """Bound but not yet listening: nobody else can take it, and connections to it are refused."""

    def __init__(self, hostname: str, number: int, flag: str) -> None:
        self._flag = flag
        try:
            # IPv4 first, so that `localhost` is 127.0.0.1.
            family, *_, address = min(socket.getaddrinfo(hostname, None, type=socket.SOCK_STREAM))
            self._socket = socket.socket(family)
        except (OSError, UnicodeError) as error:
            raise RouterError(f"cannot listen on --hostname {hostname}: {error}") from None
        self._host = str(address[0])
        self.number = number
        try:
            self._bind()
        except (OSError, OverflowError) as error:
            self.close()
            raise self.error(error) from None
        self.number = self._socket.getsockname()[1]

    @property
    def address(self) -> str:
        host = f"[{self._host}]" if ":" in self._host else self._host
        return f"{host}:{self.number}"

    def listen(self) -> socket.socket:
        try:
            self._allow_reuse()
            self._give_up_on_lost_peers()
            self._socket.listen()
        except OSError as error:
            raise self.error(error) from None
        return self._socket

    def close(self) -> None:
        self._socket.close()

    def error(self, cause: Exception) -> RouterError:
        if isinstance(cause, OSError) and cause.errno == errno.EADDRINUSE:
            reason = "the port is already in use"
        else:
            reason = getattr(cause, "strerror", None) or str(cause)
        return RouterError(
            f"cannot listen on {self.address} ({reason}): "
            f"choose another with {self._flag} or --hostname"
        )

    def _bind(self) -> None:
        """Tries without SO_REUSEADDR first, since that would let another process bind too.

        It is needed only when an earlier run has left connections in TIME_WAIT.
        """
        try:
            self._socket.bind((self._host, self.number))
        except OSError:
            self._allow_reuse()
            self._socket.bind((self._host, self.number))

    def _allow_reuse(self) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)

    def _give_up_on_lost_peers(self) -> None:
        """Drops clients that vanish or never read. Accepted sockets inherit these options."""
        set_option = self._socket.setsockopt
        set_option(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if sys.platform == "linux":
            set_option(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PROBE_AFTER_SECONDS)
            set_option(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * UNACKNOWLEDGED_SECONDS)
