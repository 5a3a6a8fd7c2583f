"""What every POST passes through: the API key, the size limits, and a watch for a disconnect."""

import asyncio
from contextlib import ExitStack, closing
from urllib.parse import quote

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shoal_router.api.http.body import BodyReader, may_be_list
from shoal_router.api.http.errors import error_response
from shoal_router.api.intake import memory_of_json
from shoal_router.api.service import Service
from shoal_router.errors import RequestError

_MAX_PATH_CHARACTERS = 64  # in logs and traces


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

        service, path = self._service, request.scope["path"]
        with service.call(f"POST {quote(path[:_MAX_PATH_CHARACTERS])}", request.headers) as call:
            request.state.call = call
            reader = BodyReader(request, service.config.payload_limit, service.intake.uploads)
            with closing(reader), ExitStack() as cleanup:
                body = await reader.read()
                cleanup.callback(asyncio.create_task(watch()).cancel)
                is_list = may_be_list(path, body)
                await call.take_input(len(body), memory_of_json(body, is_list=is_list), is_list)
                reader.close()
                await self._app(request.scope, replay_body, send)
