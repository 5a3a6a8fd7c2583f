"""The blocking client."""

import threading
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from time import monotonic, sleep
from types import MappingProxyType
from typing import Any, Literal, Self, Unpack, overload

import grpc

from shoal._client.failover import Attempts, ReplicaClient, StreamAttempts
from shoal._client.many import GenerateMany
from shoal._client.open_calls import OpenCalls
from shoal._decisions import (
    DecisionOptions,
    Decisions,
    Evidence,
    Questions,
    decide_request,
    to_decisions,
)
from shoal._errors import ShoalError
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
from shoal._window import Item, Outcome
from shoal_proto import generation_pb2 as pb
from shoal_proto.generation_pb2_grpc import GenerationStub


class Client(ReplicaClient):
    """Calls a Shoal server, or several replicas of one, over gRPC. Threads may share one client."""

    _channels: Mapping[str, grpc.Channel] = MappingProxyType({})
    _channels_lock = threading.Lock()

    def generate(
        self,
        prompt: Prompt,
        *,
        model: str | None = None,
        timeout: float | None = None,
        **parameters: Unpack[Parameters],
    ) -> Response:
        """Continues a text or token ids, or answers a list of messages."""
        message = self._call("Generate", self._named(to_wire(prompt, parameters), model), timeout)
        return to_response(message, json_format(parameters))

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        model: str | None = None,
        timeout: float | None = None,
        **parameters: Unpack[Parameters],
    ) -> Response:
        """Answers a conversation, through the model's chat template."""
        return self.generate(as_conversation(messages), model=model, timeout=timeout, **parameters)

    def stream(
        self,
        prompt: Prompt,
        *,
        model: str | None = None,
        timeout: float | None = None,
        **parameters: Unpack[Parameters],
    ) -> Generator[Chunk, None, None]:
        """Like `generate`, but yields each token. Closing the generator cancels the request."""
        attempts = StreamAttempts(self, self._named(to_wire(prompt, parameters), model), timeout)
        form = json_format(parameters)
        while not attempts.is_finished:
            sleep(attempts.pause)
            with attempts.attempt() as address:
                options = attempts.call_options()
                call = self._stubs[address].GenerateStream(attempts.request, **options)
                try:
                    for message in filter(attempts.is_new, call):
                        yield to_chunk(message, form)
                finally:
                    call.cancel()
                attempts.check_end()

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt | Request],
        *,
        return_errors: Literal[False] = False,
        model: str | None = None,
        timeout: float | None = None,
        **parameters: Unpack[Parameters],
    ) -> Generator[Response, None, None]: ...

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt | Request],
        *,
        return_errors: bool,
        model: str | None = None,
        timeout: float | None = None,
        **parameters: Unpack[Parameters],
    ) -> Generator[Response | ShoalError, None, None]: ...

    def generate_many(
        self,
        prompts: Iterable[Prompt | Request],
        *,
        return_errors: bool = False,
        model: str | None = None,
        timeout: float | None = None,
        **parameters: Unpack[Parameters],
    ) -> Generator[Response | ShoalError, None, None]:
        """Yields an answer for each prompt, in order, sending as many at once as the server takes.

        An item that is invalid or fails to generate raises its error when the iteration reaches it.
        With `return_errors`, that error is yielded instead of an answer. Any other error, such as
        an unreachable server, always raises. Closing the generator cancels the open requests.
        """
        many = GenerateMany(prompts, parameters, return_errors, model or self._model)
        with closing(self._as_completed(map(many.item, prompts), timeout, model)) as outcomes:
            for index, outcome in outcomes:
                yield from many.results(index, outcome)

    def embed(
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
        return to_embeddings(self._call("Embed", request, timeout))

    def classify(
        self,
        inputs: str | Iterable[ClassifierInput],
        *,
        model: str | None = None,
        timeout: float | None = None,
        **options: Unpack[PoolingOptions],
    ) -> Classifications:
        """Labels one text, or each of a list of texts, pairs, token ids or conversations."""
        request = self._named(classify_request(inputs, options), model)
        return to_classifications(self._call("Classify", request, timeout))

    def rerank(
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
        return to_ranking(self._call("Rerank", request, timeout))

    def decide(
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
        return to_decisions(self._call("Decide", request, timeout))

    def tokenize(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        *,
        model: str | None = None,
        timeout: float | None = None,
        **parameters: Unpack[Parameters],
    ) -> list[int]:
        """The ids that `generate` would give the model. Of its parameters, it takes a chat's."""
        request = self._named(tokenize_request(prompt, parameters), model)
        response = self._call("Tokenize", request, timeout)
        return [token.id for token in response.tokens]

    def detokenize(
        self, token_ids: Iterable[int], *, model: str | None = None, timeout: float | None = None
    ) -> str:
        """The text of these tokens, special ones included."""
        request = self._named(detokenize_request(token_ids), model)
        response = self._call("Detokenize", request, timeout)
        return str(response.text)

    def reset_prefix_cache(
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
                    stub.ResetPrefixCache(request, **options)
            except ShoalError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def info(
        self, *, model: str | None = None, task: str | None = None, timeout: float | None = None
    ) -> ServerInfo:
        """Describes `model`, or else the first that can do `task`, loading it if it never was.

        Of several replicas, the first one that answers is asked.
        """
        request = self._named(info_request(task), model)
        return to_info(self._call("Info", request, timeout))

    def models(self, *, timeout: float | None = None) -> list[ModelStatus]:
        """The server's models, in its order, and the state of each. It loads none."""
        return to_models(self._call("Models", pb.ModelsRequest(), timeout))

    def replicas(
        self, *, model: str | None = None, task: str | None = None, timeout: float | None = None
    ) -> dict[str, ServerInfo | ShoalError]:
        """Each replica's `info` by its address, or else the error that it gave."""
        request = self._named(info_request(task), model)
        options = self._call_options(timeout)
        calls = {at: stub.Info.future(request, **options) for at, stub in self._stubs.items()}
        replicas: dict[str, ServerInfo | ShoalError] = {}
        for address, call in calls.items():
            try:
                with self._translating_errors(address):
                    replicas[address] = to_info(call.result())
            except ShoalError as error:
                replicas[address] = error
        return replicas

    def close(self) -> None:
        """Cancels the calls that are open."""
        self._is_closed = True
        for channel in self._channels.values():
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def _stubs(self) -> dict[str, Any]:
        with self._channels_lock:
            if not self._channels:
                self._channels = {at: self._open_channel(grpc, at) for at in self.addresses}
        return {address: GenerationStub(channel) for address, channel in self._channels.items()}

    def _call(self, method: str, request: AnyRequest, timeout: float | None) -> Any:
        attempts = Attempts(self, request, timeout)
        while True:
            sleep(attempts.pause)
            with attempts.attempt() as address:
                send = getattr(self._stubs[address], method)
                return attempts.checked(address, send(request, **attempts.call_options()))

    def _as_completed(
        self,
        items: Iterator[Item],
        timeout: float | None,
        model: str | None,
        task: str | None = "generate",
    ) -> Generator[tuple[int, Outcome], None, None]:
        """Sends the items, and yields each one's index and outcome in the order they finish."""
        window = self._window_for(self.replicas(model=model, task=task, timeout=timeout))
        with closing(OpenCalls(self._stubs)) as calls:
            while not window.done:
                for index, request in window.sendable(monotonic()):
                    calls.start(index, request, Attempts(self, request, timeout))
                if window.wants_item and not calls.has_answer:
                    window.add(next(items, None))
                elif ended := calls.wait(window.seconds_to_wait(monotonic())):
                    window.record_outcome(*ended, monotonic())
                yield from window.finished()
