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

from shoal._connection import BaseClient
from shoal._errors import InvalidRequestError, ShoalError, UnavailableError
from shoal._requests import Parameters, Prompt, Request, check_parameters, to_wire
from shoal._responses import Chunk, Response, ServerInfo, to_chunk, to_info, to_response
from shoal._window import InOrder, Item, Outcome, Window
from shoal_proto import generation_pb2 as pb
from shoal_proto.generation_pb2_grpc import GenerationStub

_MAX_IN_FLIGHT = 2048
_CUT_SHORT = "the stream ended before the answer did"


class Client(BaseClient):
    """Calls a Shoal server over gRPC. Threads may share one client."""

    _channel: grpc.Channel | None = None
    _channel_lock = threading.Lock()

    def generate(self, prompt: Prompt, **parameters: Unpack[Parameters]) -> Response:
        """Continues a text or token ids, or answers a list of messages."""
        request = to_wire(prompt, parameters)
        with self._translating_errors():
            return to_response(self._stub.Generate(request, **self._call_options))

    def chat(
        self, messages: Sequence[Mapping[str, Any]], **parameters: Unpack[Parameters]
    ) -> Response:
        """Answers a conversation, through the model's chat template."""
        return self.generate(_conversation(messages), **parameters)

    def stream(
        self, prompt: Prompt, **parameters: Unpack[Parameters]
    ) -> Generator[Chunk, None, None]:
        """Like `generate`, but yields each token. Closing the generator cancels the request."""
        call = self._stub.GenerateStream(to_wire(prompt, parameters), **self._call_options)
        chunk = None
        try:
            with self._translating_errors():
                for message in call:
                    yield (chunk := to_chunk(message))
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
        **parameters: Unpack[Parameters],
    ) -> Generator[Response, None, None]: ...

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt | Request],
        *,
        return_errors: bool,
        **parameters: Unpack[Parameters],
    ) -> Generator[Response | ShoalError, None, None]: ...

    def generate_many(
        self,
        prompts: Iterable[Prompt | Request],
        *,
        return_errors: bool = False,
        **parameters: Unpack[Parameters],
    ) -> Generator[Response | ShoalError, None, None]:
        """Yields an answer for each prompt, in order, sending as many at once as the server takes.

        An item that is invalid or fails to generate raises its error when the iteration reaches it.
        With `return_errors`, that error is yielded instead of an answer. Any other error, such as
        an unreachable server, always raises. Closing the generator cancels the open requests.
        """
        many = _GenerateMany(prompts, parameters, return_errors)
        with closing(self._as_completed(map(many.item, prompts))) as outcomes:
            for index, outcome in outcomes:
                yield from many.results(index, outcome)

    def info(self) -> ServerInfo:
        with self._translating_errors():
            return to_info(self._stub.Info(pb.InfoRequest(), **self._call_options))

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

    def _as_completed(self, items: Iterator[Item]) -> Generator[tuple[int, Outcome], None, None]:
        """Sends the items, and yields each one's index and outcome in the order they finish."""
        window = _window_for(self.info())
        calls: dict[int, grpc.Future[pb.GenerateResponse]] = {}
        answered: SimpleQueue[int] = SimpleQueue()
        try:
            while not window.done:
                for index, request in window.sendable(monotonic()):
                    calls[index] = self._stub.Generate.future(request, **self._call_options)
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

    def _outcome(self, call: "grpc.Future[pb.GenerateResponse]") -> Outcome:
        try:
            with self._translating_errors():
                return to_response(call.result())
        except ShoalError as error:
            return error


class AsyncClient(BaseClient):
    """`Client` for asyncio. Use it only on the event loop that made its first call."""

    _channel: grpc.aio.Channel | None = None

    async def generate(self, prompt: Prompt, **parameters: Unpack[Parameters]) -> Response:
        """Continues a text or token ids, or answers a list of messages."""
        return await self._generate(to_wire(prompt, parameters))

    async def chat(
        self, messages: Sequence[Mapping[str, Any]], **parameters: Unpack[Parameters]
    ) -> Response:
        """Answers a conversation, through the model's chat template."""
        return await self.generate(_conversation(messages), **parameters)

    async def stream(
        self, prompt: Prompt, **parameters: Unpack[Parameters]
    ) -> AsyncGenerator[Chunk, None]:
        """Like `generate`, but yields each token. Closing the generator cancels the request."""
        call = self._stub.GenerateStream(to_wire(prompt, parameters), **self._call_options)
        chunk = None
        try:
            with self._translating_errors():
                async for message in call:
                    yield (chunk := to_chunk(message))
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
        **parameters: Unpack[Parameters],
    ) -> AsyncGenerator[Response, None]: ...

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt | Request] | AsyncIterable[Prompt | Request],
        *,
        return_errors: bool,
        **parameters: Unpack[Parameters],
    ) -> AsyncGenerator[Response | ShoalError, None]: ...

    async def generate_many(
        self,
        prompts: Iterable[Prompt | Request] | AsyncIterable[Prompt | Request],
        *,
        return_errors: bool = False,
        **parameters: Unpack[Parameters],
    ) -> AsyncGenerator[Response | ShoalError, None]:
        """Like `Client.generate_many`. The prompts may also come from an async iterable."""
        many = _GenerateMany(prompts, parameters, return_errors)
        async with aclosing(self._as_completed(many.items(prompts))) as outcomes:
            async for index, outcome in outcomes:
                for result in many.results(index, outcome):
                    yield result

    async def info(self) -> ServerInfo:
        with self._translating_errors():
            return to_info(await self._stub.Info(pb.InfoRequest(), **self._call_options))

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

    async def _generate(self, request: pb.GenerateRequest) -> Response:
        with self._translating_errors():
            return to_response(await self._stub.Generate(request, **self._call_options))

    async def _as_completed(
        self, items: AsyncGenerator[Item, None]
    ) -> AsyncGenerator[tuple[int, Outcome], None]:
        window = _window_for(await self.info())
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
                    calls[call := asyncio.create_task(self._outcome(request))] = index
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

    async def _outcome(self, request: pb.GenerateRequest) -> Outcome:
        try:
            return await self._generate(request)
        except ShoalError as error:
            return error


class _GenerateMany:
    """Turns the arguments of `generate_many` into items, and outcomes into ordered results."""

    def __init__(self, prompts: object, parameters: Parameters, return_errors: bool) -> None:
        if isinstance(prompts, str):
            raise InvalidRequestError("generate_many takes many prompts: put this one in a list")
        self._shared = check_parameters(parameters)
        self._return_errors = return_errors
        self._order: InOrder[Outcome] = InOrder()

    def item(self, prompt: Prompt | Request) -> Item:
        request = prompt if isinstance(prompt, Request) else Request(prompt)
        try:
            return to_wire(request.prompt, self._shared | check_parameters(request.parameters))
        except InvalidRequestError as error:
            return error

    async def items(
        self, prompts: Iterable[Prompt | Request] | AsyncIterable[Prompt | Request]
    ) -> AsyncGenerator[Item, None]:
        if isinstance(prompts, AsyncIterable):
            async for prompt in prompts:
                yield self.item(prompt)
        else:
            for prompt in prompts:
                yield self.item(prompt)

    def results(self, index: int, outcome: Outcome) -> Iterator[Outcome]:
        self._order.held[index] = outcome
        for result in self._order.release():
            if isinstance(result, ShoalError) and not self._return_errors:
                result.add_note(f"This is the item at index {self._order.next - 1}.")
                raise result
            yield result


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
