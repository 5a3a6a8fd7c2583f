"""The asyncio client. It differs from the blocking one only in how it waits."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from functools import cached_property
from time import monotonic
from types import MappingProxyType
from typing import Any, Literal, Self, Unpack, overload

import grpc

from shoal._client.failover import Attempts, ReplicaClient, StreamAttempts
from shoal._client.many import GenerateMany
from shoal._decisions import (
    DecisionOptions,
    Decisions,
    Evidence,
    Questions,
    decide_request,
    to_decisions,
)
from shoal._errors import ShoalError, UnavailableError
from shoal._models import AnyRequest, ModelStatus, info_request, to_models
from shoal._pooling import (
    Classifications,
    ClassifierInput,
    Embeddings,
    PoolingOptions,
    Ranking,
    RerankOptions,
    classify_request,
    embed_request,
    rerank_request,
    to_classifications,
    to_embeddings,
    to_ranking,
)
from shoal._requests import (
    Parameters,
    Prompt,
    Request,
    as_conversation,
    detokenize_request,
    reset_request,
    to_wire,
    tokenize_request,
)
from shoal._responses import (
    Chunk,
    Response,
    ServerInfo,
    json_format,
    to_chunk,
    to_info,
    to_response,
)
from shoal._window import Item, Outcome, WireRequest
from shoal_proto import generation_pb2 as pb
from shoal_proto.generation_pb2_grpc import GenerationStub


class AsyncClient(ReplicaClient):
    """`Client` for asyncio. Use it only on the event loop that made its first call."""

    _channels: Mapping[str, grpc.aio.Channel] = MappingProxyType({})

    async def generate(
        self,
        prompt: Prompt,
        *,
        model: str | None = None,
        timeout: float | None = None,
        **parameters: Unpack[Parameters],
    ) -> Response:
        """Continues a text or token ids, or answers a list of messages."""
        message = await self._call(
            "Generate", self._named(to_wire(prompt, parameters), model), timeout
        )
        return to_response(message, json_format(parameters))

    async def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        model: str | None = None,
        timeout: float | None = None,
        **parameters: Unpack[Parameters],
    ) -> Response:
        """Answers a conversation, through the model's chat template."""
        return await self.generate(
            as_conversation(messages), model=model, timeout=timeout, **parameters
        )

    async def stream(
        self,
        prompt: Prompt,
        *,
        model: str | None = None,
        timeout: float | None = None,
        **parameters: Unpack[Parameters],
    ) -> AsyncGenerator[Chunk, None]:
        """Like `generate`, but yields each token. Closing the generator cancels the request."""
        attempts = StreamAttempts(self, self._named(to_wire(prompt, parameters), model), timeout)
        form = json_format(parameters)
        while not attempts.is_finished:
            if attempts.pause:
                await asyncio.sleep(attempts.pause)
            with attempts.attempt() as address:
                options = attempts.call_options()
                call = self._stubs[address].GenerateStream(attempts.request, **options)
                try:
                    async for message in call:
                        if attempts.is_new(message):
                            yield to_chunk(message, form)
                finally:
                    call.cancel()
                attempts.check_end()

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt | Request] | AsyncIterable[Prompt | Request],
        *,
        return_errors: Literal[False] = False,
        model: str | None = None,
        timeout: float | None = None,
        **parameters: Unpack[Parameters],
    ) -> AsyncGenerator[Response, None]: ...

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt | Request] | AsyncIterable[Prompt | Request],
        *,
        return_errors: bool,
        model: str | None = None,
        timeout: float | None = None,
        **parameters: Unpack[Parameters],
    ) -> AsyncGenerator[Response | ShoalError, None]: ...

    async def generate_many(
        self,
        prompts: Iterable[Prompt | Request] | AsyncIterable[Prompt | Request],
        *,
        return_errors: bool = False,
        model: str | None = None,
        timeout: float | None = None,
        **parameters: Unpack[Parameters],
    ) -> AsyncGenerator[Response | ShoalError, None]:
        """Like `Client.generate_many`. The prompts may also come from an async iterable."""
        many = GenerateMany(prompts, parameters, return_errors, model or self._model)
        async with aclosing(self._as_completed(many.items(prompts), timeout, model)) as outcomes:
            async for index, outcome in outcomes:
                for result in many.results(index, outcome):
                    yield result

    async def embed(
        self,
        inputs: str | Iterable[str | Sequence[int]],
        *,
        dimensions: int | None = None,
        model: str | None = None,
        timeout: float | None = None,
        **options: Unpack[PoolingOptions],
    ) -> Embeddings:
        """A vector for one text, or for each of a list of texts or of token ids."""
        request = self._named(embed_request(inputs, dimensions, options), model)
        return to_embeddings(await self._call("Embed", request, timeout))

    async def classify(
        self,
        inputs: str | Iterable[ClassifierInput],
        *,
        model: str | None = None,
        timeout: float | None = None,
        **options: Unpack[PoolingOptions],
    ) -> Classifications:
        """Labels one text, or each of a list of texts, pairs, token ids or conversations."""
        request = self._named(classify_request(inputs, options), model)
        return to_classifications(await self._call("Classify", request, timeout))

    async def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        model: str | None = None,
        timeout: float | None = None,
        **options: Unpack[RerankOptions],
    ) -> Ranking:
        """Scores each document's relevance to the query."""
        request = self._named(rerank_request(query, documents, options), model)
        return to_ranking(await self._call("Rerank", request, timeout))

    async def decide(
        self,
        input: Evidence,
        questions: Questions,
        *,
        model: str | None = None,
        timeout: float | None = None,
        **options: Unpack[DecisionOptions],
    ) -> Decisions:
        """Answers one question about the input, or each of a list, with probabilities."""
        request = self._named(decide_request(input, questions, options), model)
        return to_decisions(await self._call("Decide", request, timeout))

    async def tokenize(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        *,
        model: str | None = None,
        timeout: float | None = None,
        **parameters: Unpack[Parameters],
    ) -> list[int]:
        """The ids that `generate` would give the model. Of its parameters, it takes a chat's."""
        request = self._named(tokenize_request(prompt, parameters), model)
        response = await self._call("Tokenize", request, timeout)
        return [token.id for token in response.tokens]

    async def detokenize(
        self, token_ids: Iterable[int], *, model: str | None = None, timeout: float | None = None
    ) -> str:
        """The text of these tokens, special ones included."""
        request = self._named(detokenize_request(token_ids), model)
        response = await self._call("Detokenize", request, timeout)
        return str(response.text)

    async def reset_prefix_cache(
        self, *, cache_salt: str | None = None, timeout: float | None = None
    ) -> None:
        """Later requests with this salt find nothing cached from before, on any replica.

        If a replica fails, its error is raised once the others have been reset.
        """
        request, options = reset_request(cache_salt), self._call_options(timeout)
        errors = []
        for address, stub in self._stubs.items():
            try:
                with self._translating_errors(address):
                    await stub.ResetPrefixCache(request, **options)
            except ShoalError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    async def info(
        self, *, model: str | None = None, task: str | None = None, timeout: float | None = None
    ) -> ServerInfo:
        """Describes `model`, or else the first that can do `task`, loading it if it never was.

        Of several replicas, the first one that answers is asked.
        """
        request = self._named(info_request(task), model)
        return to_info(await self._call("Info", request, timeout))

    async def models(self, *, timeout: float | None = None) -> list[ModelStatus]:
        """The server's models, in its order, and the state of each. It loads none."""
        return to_models(await self._call("Models", pb.ModelsRequest(), timeout))

    async def replicas(
        self, *, model: str | None = None, task: str | None = None, timeout: float | None = None
    ) -> dict[str, ServerInfo | ShoalError]:
        """Each replica's `info` by its address, or else the error that it gave."""
        request = self._named(info_request(task), model)

        async def ask(address: str) -> ServerInfo | ShoalError:
            try:
                with self._translating_errors(address):
                    options = self._call_options(timeout)
                    return to_info(await self._stubs[address].Info(request, **options))
            except ShoalError as error:
                return error

        answers = await asyncio.gather(*map(ask, self.addresses))
        return dict(zip(self.addresses, answers, strict=True))

    async def close(self) -> None:
        """Cancels the calls that are open."""
        self._is_closed = True
        for channel in self._channels.values():
            await channel.close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    @cached_property
    def _stubs(self) -> dict[str, Any]:
        self._channels = {at: self._open_channel(grpc.aio, at) for at in self.addresses}
        return {address: GenerationStub(channel) for address, channel in self._channels.items()}

    @contextmanager
    def _translating_errors(self, address: str) -> Iterator[None]:
        try:
            with super()._translating_errors(address):
                yield
        except asyncio.CancelledError:
            # grpc.aio also raises CancelledError when the channel is closed. That is the cause if
            # this task itself has not been cancelled.
            if (task := asyncio.current_task()) and not task.cancelling():
                raise UnavailableError("the client was closed") from None
            raise

    async def _call(self, method: str, request: AnyRequest, timeout: float | None) -> Any:
        attempts = Attempts(self, request, timeout)
        while True:
            if attempts.pause:  # or `close` could run before the first attempt has begun
                await asyncio.sleep(attempts.pause)
            with attempts.attempt() as address:
                send = getattr(self._stubs[address], method)
                return attempts.checked(address, await send(request, **attempts.call_options()))

    async def _as_completed(
        self, items: AsyncGenerator[Item, None], timeout: float | None, model: str | None
    ) -> AsyncGenerator[tuple[int, Outcome], None]:
        window = self._window_for(
            await self.replicas(model=model, task="generate", timeout=timeout)
        )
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
            return to_response(await self._call("Generate", request, timeout))
        except ShoalError as error:
            return error
