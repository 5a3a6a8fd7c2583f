"""The native routes that only tokenise."""

import asyncio

from fastapi import Response
from typing_extensions import TypedDict

from shoal_router.api.call import Call
from shoal_router.api.chat.prompt import chat_prompt
from shoal_router.api.http.errors import ErrorBody
from shoal_router.api.http.responses import JsonResponse
from shoal_router.api.http.routing import CurrentCall, work_router
from shoal_router.api.openai.requests import ChatRequest
from shoal_router.api.tgi.schemas import GenerateRequest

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
    return JsonResponse(await _spans(call, body.inputs, add_special_tokens=True))


@router.post("/chat_tokenize", response_model=ChatTokenizeResponse)
async def chat_tokenize(body: ChatRequest, call: CurrentCall) -> Response:
    """The prompt that `/v1/chat/completions` would make of this body, and its tokens."""
    prompt = await chat_prompt(call, body.chat())
    spans = await _spans(call, prompt.text, add_special_tokens=False)
    return JsonResponse(ChatTokenizeResponse(tokenize_response=spans, templated_text=prompt.text))


async def _spans(call: Call, text: str, *, add_special_tokens: bool) -> list[TokenSpan]:
    spans = await call.engine.tokenizer.spans(text, add_special_tokens=add_special_tokens)
    return await asyncio.to_thread(
        lambda: [TokenSpan(id=s.id, text=s.text, start=s.start, stop=s.stop) for s in spans]
    )
