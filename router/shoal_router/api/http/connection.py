"""One HTTP connection, which is closed once it has gone too long without a request."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

# Longer than load balancers keep an idle connection (commonly 60 s), so that they close it first.
IDLE_SECONDS = 75


class HttpConnection(H11Protocol):
    """Has an idle timer of its own: uvicorn's starts only after a response, and any byte ends it.

    It derives from uvicorn's h11 protocol. The httptools one does not limit the size of headers,
    and drops the body of a request that offers to upgrade to HTTP/2, as Java's client does.
    """

    _idle_timer: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_idle_timer()

    def on_response_complete(self) -> None:
        self._idle_timer.cancel()
        if not self.transport.is_closing():
            self._start_idle_timer()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle_timer.cancel()
        super().connection_lost(exc)

    def _should_upgrade(self) -> bool:
        """Answers an offer to upgrade in HTTP/1.1, without the warning that uvicorn would log."""
        return False

    def _start_idle_timer(self) -> None:
        self._idle_timer = self.loop.call_later(IDLE_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()
