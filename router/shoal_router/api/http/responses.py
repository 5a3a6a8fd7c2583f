"""JSON responses and server-sent events."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from shoal_router.api.call import Call
from shoal_router.errors import RequestError

KEEP_ALIVE_SECONDS = 15.0
COMMENT = b":\n\n"  # an event that every client skips
_WRITE_BYTES = 262_144

Emit = Callable[[object], Awaitable[None]]  # takes one event, or the bytes of framed events


def json_bytes(content: object) -> bytes:
    return to_json(content, inf_nan_mode="null")


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return json_bytes(content)


class ChunkedJsonResponse(StreamingResponse):
    media_type = JsonResponse.media_type

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.stream_response(send)  # the gate is already watching for a disconnect


class LongJsonResponse(Response):
    """An object with one long list, whose items are serialised already. They are never joined."""

    media_type = JsonResponse.media_type

    def __init__(
        self,
        content: Mapping[str, object],
        key: str,
        items: Sequence[Sequence[bytes]],
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """Sends `content`, with `items` as the value of `key`. Each item is given in parts."""
        opening = b"%b:[" % to_json(key)
        before, _, after = json_bytes({**content, key: []}).partition(opening)
        listed = [part for item in items for part in (b",", *item)][1:]
        self._parts = deque([before + opening, *listed, after])
        self.status_code = 200
        self.background = None
        self.init_headers({**(headers or {}), "content-length": str(sum(map(len, self._parts)))})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        parts = self._parts
        while parts:
            body = bytearray()
            while parts and len(body) < _WRITE_BYTES:
                body += parts.popleft()
            await send({"type": "http.response.body", "body": body, "more_body": bool(parts)})
            if parts:
                await asyncio.sleep(0)


class EventStream(Response):
    """Sends what `produce` emits, then `terminator`, or an error in its place if it fails."""

    media_type = "text/event-stream"

    def __init__(
        self,
        call: Call,
        produce: Callable[[Emit], Awaitable[None]],
        *,
        error_body: Callable[[RequestError], object],
        headers: Mapping[str, str],
        terminator: bytes = b"",
        ping: bytes = COMMENT,
    ) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers({**headers, "cache-control": "no-cache", "x-accel-buffering": "no"})
        self._call = call
        self._produce = produce
        self._error_body = error_body
        self._terminator = terminator
        self._ping = ping
        self._last_write = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def emit(event: object) -> None:
            self._last_write = time.monotonic()
            await send({"type": "http.response.body", "body": _framed(event), "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        keep_alive = asyncio.create_task(self._keep_alive(send))
        ending = self._terminator
        try:
            await self._produce(emit)
        except RequestError as error:
            self._call.report(error)
            ending = _framed(self._error_body(error))
        finally:
            keep_alive.cancel()
        await send({"type": "http.response.body", "body": ending})

    async def _keep_alive(self, send: Send) -> None:
        """A ping now and then stops proxies from closing a stream that waits its turn."""
        while True:
            await asyncio.sleep(self._last_write + KEEP_ALIVE_SECONDS - time.monotonic())
            if time.monotonic() >= self._last_write + KEEP_ALIVE_SECONDS:
                self._last_write = time.monotonic()
                await send({"type": "http.response.body", "body": self._ping, "more_body": True})


def frame(event: object) -> bytes:
    """A server-sent event. It is ASCII, as some clients split lines at Unicode's separators too."""
    return b"data: %b\n\n" % to_json(event, inf_nan_mode="null", ensure_ascii=True)


def named_frames(events: Iterable[Mapping[str, Any]]) -> bytes:
    """Server-sent events that each have their `type` as their name."""
    return b"".join(b"event: %b\n%b" % (event["type"].encode(), frame(event)) for event in events)


def _framed(event: object) -> bytes:
    return event if isinstance(event, bytes) else frame(event)
