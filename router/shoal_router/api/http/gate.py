"""What every POST passes through: the API key, the size limit, and the watch for a disconnect."""

import asyncio
from urllib.parse import quote

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shoal_router.api.http.errors import BadBody, error_response
from shoal_router.api.service import Service
from shoal_router.errors import RequestError

_MAX_PATH_CHARACTERS = 64  # in logs and traces
BODY_PAUSE_SECONDS = 60.0


class Gate:
    """Opens the request's `Call`, and cancels the route the moment that its client goes away."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":
            await self._app(scope, receive, send)
            return
        request = Request(scope, receive)
        connection = asyncio.timeout(None)  # made to expire by a disconnect
        try:
            async with connection:
                await self._run(request, send, connection)
        except RequestError as error:
            await error_response(request, error)(scope, receive, send)
        except TimeoutError:
            if not connection.expired():
                raise

    async def _run(self, request: Request, send: Send, connection: asyncio.Timeout) -> None:
        async def replay_body() -> Message:
            return {"type": "http.request", "body": body}

        async def watch() -> None:
            await request.receive()  # after the body, the only message left is the disconnect
            connection.reschedule(0)

        name = f"POST {quote(request.scope['path'][:_MAX_PATH_CHARACTERS])}"
        with self._service.call(name, request.headers) as call:
            request.state.call = call
            body = await _read_body(request, self._service.config.payload_limit)
            watcher = asyncio.create_task(watch())
            try:
                await self._app(request.scope, replay_body, send)
            finally:
                watcher.cancel()


async def _read_body(request: Request, limit: int) -> bytes:
    # The HTTP parser has checked that the header is a number.
    _check_size(int(request.headers.get("content-length", 0)), limit)
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_PAUSE_SECONDS) as pause:
            async for chunk in request.stream():
                body += chunk
                _check_size(len(body), limit)
                pause.reschedule(asyncio.get_running_loop().time() + BODY_PAUSE_SECONDS)
    except TimeoutError:
        raise BadBody(408, f"no more of the body came for {BODY_PAUSE_SECONDS:g} s") from None
    except ClientDisconnect:
        raise BadBody(400, "the connection closed before the body ended") from None
    return bytes(body)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise BadBody(
            413,
            f"the body has at least {size} bytes, and the limit is {limit}: "
            "send less, or raise --payload-limit",
        )
