"""One HTTP connection. It is closed when it has been idle too long, or descriptors run short."""

import asyncio
from functools import partial
from typing import Any

import h11
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from shoal_router.api.http.chunks import ChunkWriter
from shoal_router.api.http.descriptors import DescriptorReserve, Room
from shoal_router.api.http.dialects import RouteTable
from shoal_router.api.http.responses import adding_header
from shoal_router.errors import Unavailable

# Longer than load balancers keep an idle connection (commonly 60 s), so that they close it first.
IDLE_SECONDS = 75
_DISCARD_PAUSE_SECONDS = 0.005
_UNAVAILABLE = b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"


class HttpConnection(H11Protocol):
    """Has an idle timer of its own: uvicorn's starts only after a response, and any byte ends it.

    It derives from uvicorn's h11 protocol. The httptools one does not limit the size of headers,
    and drops the body of a request that offers to upgrade to HTTP/2, as Java's client does.
    """

    _idle_timer: asyncio.TimerHandle
    _room: Room

    def __init__(
        self, *args: Any, routes: RouteTable, reserve: DescriptorReserve, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._routes = routes
        self._reserve = reserve

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._room = self._reserve.make_room(transport.get_extra_info("socket").fileno())
        self.app: ASGIApp = partial(ChunkWriter(transport, self.flow).offer, self.app)
        if self._room is not Room.AMPLE:
            self.app = partial(self._answer_once, self.app)
        self._become_idle()

    def handle_events(self) -> None:
        super().handle_events()
        if not self._is_idle:
            self._reserve.mark_not_idle(self._close_to_make_room)
        elif self.conn.their_state is h11.SEND_BODY:
            # The rest of a refused body is read only to be dropped, so that need not hog the loop.
            self.flow.pause_reading()
            self.loop.call_later(_DISCARD_PAUSE_SECONDS, self._resume_reading)

    def on_response_complete(self) -> None:
        self._idle_timer.cancel()
        if not self.transport.is_closing():
            self._become_idle()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle_timer.cancel()
        self._reserve.mark_not_idle(self._close_to_make_room)
        super().connection_lost(exc)

    def _should_upgrade(self) -> bool:
        """Answers an offer to upgrade in HTTP/1.1, without the warning that uvicorn would log."""
        return False

    @property
    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _become_idle(self) -> None:
        self._idle_timer = self.loop.call_later(IDLE_SECONDS, self._close_if_idle)
        self._reserve.mark_idle(self._close_to_make_room, self._room)

    def _resume_reading(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def _close_if_idle(self) -> None:
        if self._is_idle:
            self.transport.close()

    def _close_to_make_room(self) -> None:
        """Answers 503 first if it is unused: a client expects only a used one to be closed."""
        if self.cycle is None and not self.transport.is_closing():
            self.transport.write(_UNAVAILABLE)
        self.transport.close()

    async def _answer_once(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        if self._room is Room.NONE and scope["method"] == "POST":
            error = Unavailable("the server has no room for another connection: try again later")
            app = self._routes.error_response(scope, error)
        await app(scope, receive, adding_header(send, (b"connection", b"close")))
