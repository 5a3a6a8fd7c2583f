"""The native routes that only tokenise."""

import asyncio
from collections.abc import Sequence

from fastapi import Response
from pydantic_core import to_json
from typing_extensions import TypedDict

from shoal_router.api.http.errors import ErrorBody
from shoal_router.api.http.responses import JsonResponse
from shoal_router.api.http.routing import CurrentCall, work_router
from shoal_router.api.openai.requests import ChatRequest
from shoal_router.api.tgi.schemas import GenerateRequest
from shoal_router.text import tokenizer

_SLICE = 2000

router = work_router("TGI", ErrorBody)


class TokenSpan(TypedDict):
    """`start` and `stop` are offsets into the text's UTF-8 bytes."""

    id: int
    text: str
    start: int
    stop: int


class ChatTokenizeResponse(TypedDict):
    tokenize_response: list[TokenSpan]
    templated_text: str


@router.post("/tokenize", response_model=list[TokenSpan])
async def tokenize(body: GenerateRequest, call: CurrentCall) -> Response:
    """The tokens of `inputs`, special ones included."""
    listed = await _as_json(await call.engine.tokenizer.spans(body.inputs))
    return Response(listed, media_type=JsonResponse.media_type)


@router.post("/chat_tokenize", response_model=ChatTokenizeResponse)
async def chat_tokenize(body: ChatRequest, call: CurrentCall) -> Response:
    """The prompt that `/v1/chat/completions` would make of this body, and its tokens."""
    prompt = await call.prompts.build(body.chat())
    listed = await _as_json(await call.engine.tokenizer.chat_spans(prompt.text, prompt.token_ids))
    content = b'{"tokenize_response":%b,"templated_text":%b}' % (listed, to_json(prompt.text))
    return Response(content, media_type=JsonResponse.media_type)


async def _as_json(spans: Sequence[tokenizer.TokenSpan]) -> bytes:
    """A slice at a time: a million tokens at once would hold up every stream."""
    pieces = []
    for first in range(0, len(spans), _SLICE):
        pieces.append(to_json([span._asdict() for span in spans[first : first + _SLICE]])[1:-1])
        await asyncio.sleep(0)
    return b"[%b]" % b",".join(pieces)
