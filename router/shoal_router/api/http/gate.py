"""What every POST passes through: the API key, the size limit, and the watch for a disconnect."""

import asyncio

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shoal_router.api.http.errors import BadBody, error_response
from shoal_router.api.service import Service
from shoal_router.errors import RequestError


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
        try:
            with self._service.call(f"POST {scope['path']}", request.headers) as call:
                request.state.call = call
                body = await _read_body(request, self._service.config.payload_limit)
                await self._run_while_connected(scope, body, receive, send)
        except RequestError as error:
            await error_response(request, error)(scope, receive, send)
        except ClientDisconnect:
            pass

    async def _run_while_connected(
        self, scope: Scope, body: bytes, receive: Receive, send: Send
    ) -> None:
        async def replay_body() -> Message:
            return {"type": "http.request", "body": body}

        async def watch() -> None:
            await receive()  # after the body, the only message left is the disconnect
            connection.reschedule(0)

        connection = asyncio.timeout(None)
        try:
            async with connection:
                watcher = asyncio.create_task(watch())
                try:
                    await self._app(scope, replay_body, send)
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not connection.expired():
                raise


async def _read_body(request: Request, limit: int) -> bytes:
    _check_size(_declared_size(request.headers), limit)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_size(len(body), limit)
    return bytes(body)


def _declared_size(headers: Headers) -> int:
    return int(headers.get("content-length", 0))  # the HTTP parser has checked that it is a number


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise BadBody(
            413,
            f"The body has at least {size} bytes, and the limit is {limit}. "
            "Send less, or raise --payload-limit.",
        )
