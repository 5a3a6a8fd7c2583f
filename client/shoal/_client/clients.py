"""The blocking client and the asyncio one. They differ only in how they wait."""

import asyncio
import threading
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import aclosing, closing, contextmanager, suppress
from functools import cached_property, partial
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, Literal, Self, Unpack, overload

import grpc

from shoal._client.many import GenerateMany
from shoal._connection import BaseClient
from shoal._errors import InvalidRequestError, ShoalError, UnavailableError
from shoal._requests import Parameters, Prompt, Request, to_wire
from shoal._responses import (
    Chunk,
    Response,
    ServerInfo,
    json_format,
    parsed_as,
    to_choices,
    to_chunk,
    to_info,
    to_response,
)
from shoal._window import Item, Outcome, Window, WireRequest
from shoal_proto import generation_pb2 as pb
from shoal_proto.generation_pb2_grpc import GenerationStub

_MAX_IN_FLIGHT = 2048
_CUT_SHORT = "the stream ended before the answer did"


class Client(BaseClient):
    """Calls a Shoal server over gRPC. Threads may share one client."""

    _channel: grpc.Channel | None = None
    _channel_lock = threading.Lock()

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **parameters: Unpack[Parameters]
    ) -> Response:
        """Continues a text or token ids, or answers a list of messages."""
        request = to_wire(prompt, parameters)
        with self._translating_errors():
            message = self._stub.Generate(request, **self._call_options(timeout))
        return to_response(message, json_format(parameters))

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        timeout: float | None = None,
        **parameters: Unpack[Parameters],
    ) -> Response:
        """Answers a conversation, through the model's chat template."""
        return self.generate(_conversation(messages), timeout=timeout, **parameters)

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **parameters: Unpack[Parameters]
    ) -> Generator[Chunk, None, None]:
        """Like `generate`, but yields each token. Closing the generator cancels the request."""
        call = self._stub.GenerateStream(to_wire(prompt, parameters), **self._call_options(timeout))
        chunk, form = None, json_format(parameters)
        try:
            with self._translating_errors():
                for message in call:
                    yield (chunk := to_chunk(message, form))
        finally:
            call.cancel()
        if chunk is None or chunk.response is None:
            raise UnavailableError(_CUT_SHORT)

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt | Request],
        *,
        return_errors: Literal[False] = False,
        timeout: float | None = None,
        **parameters: Unpack[Parameters],
    ) -> Generator[Response, None, None]: ...

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt | Request],
        *,
        return_errors: bool,
        timeout: float | None = None,
        **parameters: Unpack[Parameters],
    ) -> Generator[Response | ShoalError, None, None]: ...

    def generate_many(
        self,
        prompts: Iterable[Prompt | Request],
        *,
        return_errors: bool = False,
        timeout: float | None = None,
        **parameters: Unpack[Parameters],
    ) -> Generator[Response | ShoalError, None, None]:
        """Yields an answer for each prompt, in order, sending as many at once as the server takes.

        An item that is invalid or fails to generate raises its error when the iteration reaches it.
        With `return_errors`, that error is yielded instead of an answer. Any other error, such as
        an unreachable server, always raises. Closing the generator cancels the open requests.
        """
        many = GenerateMany(prompts, parameters, return_errors)
        with closing(self._as_completed(map(many.item, prompts), timeout)) as outcomes:
            for index, outcome in outcomes:
                yield from many.results(index, outcome)

    def info(self, *, timeout: float | None = None) -> ServerInfo:
        with self._translating_errors():
            return to_info(self._stub.Info(pb.InfoRequest(), **self._call_options(timeout)))

    def close(self) -> None:
        """Cancels the calls that are open."""
        if self._channel is not None:
            self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def _stub(self) -> Any:
        with self._channel_lock:
            self._channel = self._channel or self._open_channel(grpc)
        return GenerationStub(self._channel)

    def _as_completed(
        self, items: Iterator[Item], timeout: float | None = None
    ) -> Generator[tuple[int, Outcome], None, None]:
        """Sends the items, and yields each one's index and outcome in the order they finish."""
        window = _window_for(self.info(timeout=timeout))
        calls: dict[int, grpc.Future[Any]] = {}
        answered: SimpleQueue[int] = SimpleQueue()
        try:
            while not window.done:
                for index, request in window.sendable(monotonic()):
                    calls[index] = self._method_for(request).future(
                        request, **self._call_options(timeout)
                    )
                    calls[index].add_done_callback(partial(_queue_index, answered, index))
                if window.wants_item and answered.empty():
                    window.add(next(items, None))
                else:
                    with suppress(Empty):
                        index = answered.get(timeout=window.seconds_to_wait(monotonic()))
                        window.record_outcome(index, self._outcome(calls.pop(index)), monotonic())
                yield from window.finished()
        finally:
            for call in calls.values():
                call.cancel()

    def _method_for(self, request: WireRequest) -> Any:
        is_body = isinstance(request, pb.OpenAIRequest)
        return self._stub.GenerateOpenAI if is_body else self._stub.Generate

    def _outcome(self, call: "grpc.Future[Any]") -> Outcome:
        try:
            with self._translating_errors():
                reply = call.result()
            return to_choices(reply) if isinstance(reply, pb.OpenAIResponse) else to_response(reply)
        except ShoalError as error:
            return error


class AsyncClient(BaseClient):
    """`Client` for asyncio. Use it only on the event loop that made its first call."""

    _channel: grpc.aio.Channel | None = None

    async def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **parameters: Unpack[Parameters]
    ) -> Response:
        """Continues a text or token ids, or answers a list of messages."""
        response = await self._generate(to_wire(prompt, parameters), timeout)
        return parsed_as(response, json_format(parameters))

    async def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        timeout: float | None = None,
        **parameters: Unpack[Parameters],
    ) -> Response:
        """Answers a conversation, through the model's chat template."""
        return await self.generate(_conversation(messages), timeout=timeout, **parameters)

    async def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **parameters: Unpack[Parameters]
    ) -> AsyncGenerator[Chunk, None]:
        """Like `generate`, but yields each token. Closing the generator cancels the request."""
        call = self._stub.GenerateStream(to_wire(prompt, parameters), **self._call_options(timeout))
        chunk, form = None, json_format(parameters)
        try:
            with self._translating_errors():
                async for message in call:
                    yield (chunk := to_chunk(message, form))
        finally:
            call.cancel()
        if chunk is None or chunk.response is None:
            raise UnavailableError(_CUT_SHORT)

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt | Request] | AsyncIterable[Prompt | Request],
        *,
        return_errors: Literal[False] = False,
        timeout: float | None = None,
        **parameters: Unpack[Parameters],
    ) -> AsyncGenerator[Response, None]: ...

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt | Request] | AsyncIterable[Prompt | Request],
        *,
        return_errors: bool,
        timeout: float | None = None,
        **parameters: Unpack[Parameters],
    ) -> AsyncGenerator[Response | ShoalError, None]: ...

    async def generate_many(
        self,
        prompts: Iterable[Prompt | Request] | AsyncIterable[Prompt | Request],
        *,
        return_errors: bool = False,
        timeout: float | None = None,
        **parameters: Unpack[Parameters],
    ) -> AsyncGenerator[Response | ShoalError, None]:
        """Like `Client.generate_many`. The prompts may also come from an async iterable."""
        many = GenerateMany(prompts, parameters, return_errors)
        async with aclosing(self._as_completed(many.items(prompts), timeout)) as outcomes:
            async for index, outcome in outcomes:
                for result in many.results(index, outcome):
                    yield result

    async def info(self, *, timeout: float | None = None) -> ServerInfo:
        with self._translating_errors():
            return to_info(await self._stub.Info(pb.InfoRequest(), **self._call_options(timeout)))

    async def close(self) -> None:
        """Cancels the calls that are open."""
        if self._channel is not None:
            await self._channel.close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    @cached_property
    def _stub(self) -> Any:
        self._channel = self._open_channel(grpc.aio)
        return GenerationStub(self._channel)

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            with super()._translating_errors():
                yield
        except asyncio.CancelledError:
            # grpc.aio also raises CancelledError when the channel is closed. That is the cause if
            # this task itself has not been cancelled.
            if (task := asyncio.current_task()) and not task.cancelling():
                raise UnavailableError("the client was closed") from None
            raise

    async def _generate(self, request: WireRequest, timeout: float | None) -> Response:
        with self._translating_errors():
            return to_response(await self._stub.Generate(request, **self._call_options(timeout)))

    async def _as_completed(
        self, items: AsyncGenerator[Item, None], timeout: float | None
    ) -> AsyncGenerator[tuple[int, Outcome], None]:
        window = _window_for(await self.info(timeout=timeout))
        calls: dict[asyncio.Future[Any], int] = {}
        # The next item is awaited in a task, so that a slow iterable does not delay the answers.
        next_item: asyncio.Future[Any] | None = None
        ready: asyncio.Queue[asyncio.Future[Any]] = asyncio.Queue()
        try:
            while not window.done:
                if window.wants_item and next_item is None:
                    next_item = asyncio.ensure_future(anext(items, None))
                    next_item.add_done_callback(ready.put_nowait)
                for index, request in window.sendable(monotonic()):
                    calls[call := asyncio.create_task(self._outcome(request, timeout))] = index
                    call.add_done_callback(ready.put_nowait)
                try:
                    async with asyncio.timeout(window.seconds_to_wait(monotonic())):
                        event = await ready.get()
                except TimeoutError:
                    continue
                if event is next_item:
                    window.add(event.result())
                    next_item = None
                else:
                    window.record_outcome(calls.pop(event), event.result(), monotonic())
                for finished in window.finished():
                    yield finished
        finally:
            for task in filter(None, (*calls, next_item)):
                task.cancel()

    async def _outcome(self, request: WireRequest, timeout: float | None) -> Outcome:
        try:
            return await self._generate(request, timeout)
        except ShoalError as error:
            return error


def _window_for(info: ServerInfo) -> Window:
    # The server reserves some of its request slots for interactive requests. A window as large as
    # all the slots therefore keeps a few items queued at the server, ready to run next.
    return Window(min(max(info.max_concurrent_requests, 1), _MAX_IN_FLIGHT))


def _queue_index(answered: SimpleQueue[int], index: int, _call: object) -> None:
    answered.put(index)


def _conversation(messages: Sequence[Mapping[str, Any]]) -> Prompt:
    if isinstance(messages, str):
        raise InvalidRequestError('chat takes messages, like [{"role": "user", "content": "Hi"}]')
    return messages
