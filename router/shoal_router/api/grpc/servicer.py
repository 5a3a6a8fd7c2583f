"""shoal.v1.Generation. A deadline or a cancellation cancels the handler, which closes its call."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import islice
from typing import Any, NoReturn

import grpc
from google.protobuf.message import Message

from shoal_proto import generation_pb2 as pb
from shoal_proto import generation_pb2_grpc
from shoal_router.api.core.call import Call
from shoal_router.api.core.choices import Choices
from shoal_router.api.core.errors import Unauthenticated, message_of
from shoal_router.api.core.headers import REQUEST_ID, request_id_of
from shoal_router.api.core.intake import memory_of_json, memory_of_text, priority_in
from shoal_router.api.core.lists import run_list
from shoal_router.api.core.service import Service
from shoal_router.api.grpc.decisions import answer_decide
from shoal_router.api.grpc.models import UnknownModel, item_model, naming_unknown_models, use_model
from shoal_router.api.grpc.openai import ROUTES, answer_body
from shoal_router.api.grpc.pooling import (
    PoolingRequest,
    answer_classify,
    answer_embed,
    answer_rerank,
)
from shoal_router.api.grpc.requests import chat_of, translate
from shoal_router.api.grpc.responses import Responder
from shoal_router.api.shared.model_names import answers_unknown_names
from shoal_router.api.shared.server_info import find_info
from shoal_router.api.shared.tokens import detokenized
from shoal_router.errors import InvalidRequest, Overloaded, Refused, RequestError, Unavailable
from shoal_router.payload import count_beside_images
from shoal_router.text.tokenizer import TokenSpan

_Context = grpc.aio.ServicerContext[Any, Any]

# Tokenize holds its whole response, which may have a token for each byte of the text.
# Detokenize holds an object and a text for each id.
_TOKENIZE_RESPONSE_FACTOR = 64
# Images are sought among this many messages and parts, as the search holds up the event loop.
_MAX_COUNTED = 10_000

_LISTS = pb.GenerateBatchRequest | pb.DecideRequest | PoolingRequest

_CODES = {
    Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    UnknownModel: grpc.StatusCode.NOT_FOUND,
    InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Unavailable: grpc.StatusCode.UNAVAILABLE,
}


class GenerationServicer(generation_pb2_grpc.GenerationServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def Generate(self, request: pb.GenerateRequest, context: _Context) -> pb.GenerateResponse:
        async with self._call("Generate", request, context) as call:
            return await _generate(call, call.id, request, background=request.background)

    async def GenerateStream(  # type: ignore[override]
        self, request: pb.GenerateRequest, context: _Context
    ) -> None:
        """Writes, and does not yield: a generator cancelled during a write would stay open."""
        async with self._call("GenerateStream", request, context) as call:
            choices, responder = await _start(call, call.id, request, request.background)
            await choices.stream(lambda _, event: context.write(responder.piece(event)))

    async def GenerateBatch(
        self, request: pb.GenerateBatchRequest, context: _Context
    ) -> pb.GenerateBatchResponse:
        async def answer(request_id: str, item: pb.GenerateRequest) -> pb.GenerateResponse:
            _check_size(call, item)
            item_model(call, item, request.model)
            return await _generate(call, request_id, item, background=True)

        async with self._call("GenerateBatch", request, context) as call:
            results = await run_list(call, request.requests, answer)
            return pb.GenerateBatchResponse(results=map(_batch_result, results))

    async def GenerateOpenAI(
        self, request: pb.OpenAIRequest, context: _Context
    ) -> pb.OpenAIResponse:
        async with self._call("GenerateOpenAI", request, context) as call:
            return await answer_body(call, request)

    async def Embed(self, request: pb.EmbedRequest, context: _Context) -> pb.EmbedResponse:
        async with self._call("Embed", request, context) as call:
            return await answer_embed(call, request)

    async def Classify(self, request: pb.ClassifyRequest, context: _Context) -> pb.ClassifyResponse:
        async with self._call("Classify", request, context) as call:
            return await answer_classify(call, request)

    async def Rerank(self, request: pb.RerankRequest, context: _Context) -> pb.RerankResponse:
        async with self._call("Rerank", request, context) as call:
            return await answer_rerank(call, request)

    async def Decide(self, request: pb.DecideRequest, context: _Context) -> pb.DecideResponse:
        async with self._call("Decide", request, context) as call:
            return await answer_decide(call, request)

    async def Tokenize(self, request: pb.TokenizeRequest, context: _Context) -> pb.TokenizeResponse:
        async with self._call("Tokenize", request, context) as call:
            tokenizer = call.engine.tokenizer
            if request.HasField("chat"):
                prompt = await call.chat_prompt(await call.offload.run(chat_of, request.chat))
                text, pieces = prompt.text, tokenizer.chat_spans(prompt.text, prompt.token_ids)
            else:
                text, pieces = request.prompt, tokenizer.spans(request.prompt)
            response = pb.TokenizeResponse(text=text)
            async for spans in pieces:
                await call.offload.run(_add_spans, response, spans)
            return response

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: _Context
    ) -> pb.DetokenizeResponse:
        async with self._call("Detokenize", request, context) as call:
            [text] = await call.offload.run(detokenized, call, "token_ids", [request.token_ids])
            return pb.DetokenizeResponse(text=text)

    async def ResetPrefixCache(
        self, request: pb.ResetPrefixCacheRequest, context: _Context
    ) -> pb.ResetPrefixCacheResponse:
        async with self._call("ResetPrefixCache", request, context) as call:
            call.models.shared.cache_resets.reset(request.cache_salt)
            return pb.ResetPrefixCacheResponse()

    async def Info(self, request: pb.InfoRequest, context: _Context) -> pb.InfoResponse:
        try:
            with naming_unknown_models():
                headers = _headers(context)
                model, info = await find_info(self._service, request.model, request.task, headers)
        except RequestError as error:
            await _abort(context, error)
        fields: dict[str, Any] = {
            **info,
            "openai_routes": ROUTES,
            "answers_unknown_names": answers_unknown_names(model),
            "former_model_fingerprints": model.former_fingerprints,
            "max_image_bytes": model.config.max_image_bytes,
            "is_gguf": model.config.model_path.is_file(),
        }
        names = pb.InfoResponse.DESCRIPTOR.fields_by_name
        return pb.InfoResponse(**{name: fields[name] for name in names})

    async def Models(self, request: pb.ModelsRequest, context: _Context) -> pb.ModelsResponse:
        status: Any = self._service.models.status()
        del status["grpc_port"]
        return pb.ModelsResponse(**status)

    @asynccontextmanager
    async def _call(self, method: str, request: Message, context: _Context) -> AsyncIterator[Call]:
        headers = _headers(context)
        request_id = request_id_of(headers)
        context.set_trailing_metadata([(REQUEST_ID, request_id)])
        try:
            with self._service.call(f"shoal.v1.Generation/{method}", request_id, headers) as call:
                await _take_input(call, request)
                if not isinstance(request, pb.GenerateBatchRequest):  # whose items fail alone
                    _check_size(call, request)
                if not isinstance(request, pb.ResetPrefixCacheRequest):  # which is for them all
                    await use_model(call, request)
                yield call
        except RequestError as error:
            await _abort(context, error)


def _headers(context: _Context) -> dict[str, str]:
    metadata = context.invocation_metadata() or ()
    return {name: value for name, value in metadata if isinstance(value, str)}


async def _abort(context: _Context, error: RequestError) -> NoReturn:
    codes = (code for kind, code in _CODES.items() if isinstance(error, kind))
    await context.abort(next(codes, grpc.StatusCode.INTERNAL), message_of(error))


async def _take_input(call: Call, request: Message) -> None:
    size = request.ByteSize()
    waits = isinstance(request, _LISTS) or getattr(request, "background", False)
    if isinstance(request, pb.TokenizeRequest | pb.DetokenizeRequest):
        memory = size * _TOKENIZE_RESPONSE_FACTOR
    elif isinstance(request, pb.OpenAIRequest):
        memory = memory_of_json(request.SerializeToString(), is_list=waits)
    else:
        memory = memory_of_text(size, is_list=waits)
    await call.input.take(size, memory, waits, _priority_of(request))


def _priority_of(request: Message) -> int:
    """A list of requests has its first one's."""
    if isinstance(request, pb.GenerateBatchRequest) and request.requests:
        return request.requests[0].parameters.priority
    if isinstance(request, pb.GenerateRequest):
        return request.parameters.priority
    if isinstance(request, PoolingRequest):
        return request.options.priority
    if isinstance(request, pb.DecideRequest):
        return request.priority
    return priority_in(request.body.encode()) if isinstance(request, pb.OpenAIRequest) else 0


async def _start(
    call: Call, request_id: str, message: pb.GenerateRequest, background: bool
) -> tuple[Choices, Responder]:
    with call.admission.reserving_slot(background=background):
        request, prompt = await translate(call, request_id, message)
    choices = await Choices.start(call, request, background=background)
    seed, ids = choices.prompts[0].seed, choices.returned_prompt(0)
    return choices, Responder(prompt, choices.identity, seed, prompt_ids=ids)


async def _generate(
    call: Call, request_id: str, message: pb.GenerateRequest, *, background: bool
) -> pb.GenerateResponse:
    choices, responder = await _start(call, request_id, message, background)
    with_tokens = message.parameters.details or message.parameters.top_n_tokens > 0
    [response] = await choices.collect_as(
        lambda _, answer: responder.whole(answer, with_tokens=with_tokens)
    )
    return response


def _add_spans(response: pb.TokenizeResponse, spans: list[TokenSpan]) -> None:
    for span in spans:
        response.tokens.add(**span)


def _batch_result(result: pb.GenerateResponse | RequestError) -> pb.BatchResult:
    if isinstance(result, RequestError):
        error = pb.Error(message=message_of(result), error_type=result.error_type)
        return pb.BatchResult(error=error)
    return pb.BatchResult(response=result)


def _check_size(call: Call, request: Message) -> None:
    limit = call.payload_limit
    size = beside_images = request.ByteSize()
    if size <= limit.beside_images:
        return
    if isinstance(request, pb.OpenAIRequest):
        body = request.body.encode()
        # The defaults have a limit of their own. The body is checked again once it is parsed.
        size, beside_images = len(body), max(count_beside_images(body), size - len(body))
    elif isinstance(request, pb.GenerateRequest | pb.TokenizeRequest):
        messages = islice(request.chat.messages, _MAX_COUNTED)
        parts = islice((part for each in messages for part in each.parts), _MAX_COUNTED)
        beside_images -= sum(len(part.image) + len(part.image_url) for part in parts)
    elif isinstance(request, pb.DecideRequest):
        given = islice(request.input, _MAX_COUNTED)
        beside_images -= sum(len(part.image) + len(part.image_url) for part in given)
    if complaint := limit.complaint(size, beside_images):
        raise Refused(f"the request has {complaint}")
