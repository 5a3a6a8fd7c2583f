"""/tokenize and /decode, as Text Embeddings Inference has them."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import Body as WholeBody
from fastapi import Response
from pydantic import Discriminator, Field, Tag
from typing_extensions import TypedDict

from shoal_router.api.core.call import Call
from shoal_router.api.http.responses import ChunkedJsonResponse, JsonResponse, json_bytes
from shoal_router.api.http.routing import CurrentCall, WorkRouter
from shoal_router.api.openai.tokens import VllmTokenize, list_tokens, tokenize_form
from shoal_router.api.shared.fields import Body, Items, ShortList, listed
from shoal_router.api.shared.tokens import detokenized
from shoal_router.api.tei.pooling import require_some
from shoal_router.api.tgi.errors import NATIVE_ERRORS
from shoal_router.text.pooled_inputs import prompt_of
from shoal_router.text.tokenizer import TokenSpan

router = WorkRouter("TEI", NATIVE_ERRORS)


class TokenizeRequest(Body):
    inputs: ShortList[str | Items[str]]
    add_special_tokens: bool | None = None
    prompt_name: str | None = None


class DecodeRequest(Body):
    ids: ShortList[Items[int] | Items[Items[int]]]
    skip_special_tokens: bool | None = Field(None, description="The default is true.")


class Token(TypedDict):
    """`special` is for those that the tokenizer adds, which have no place in the text."""

    id: int
    text: str
    special: bool
    start: int | None
    stop: int | None


_AnyBody = Annotated[
    Annotated[TokenizeRequest, Tag("<inputs>")] | VllmTokenize, Discriminator(tokenize_form)
]


async def tokenize(body: Annotated[_AnyBody, WholeBody()], call: CurrentCall) -> Response:
    """A list of tokens for each input, as the model would read it whole, after its prompt."""
    if not isinstance(body, TokenizeRequest):
        return await list_tokens(body, call)
    require_some("inputs", body.inputs)
    pooling, tokenizer = call.engine.info.pooling, call.engine.tokenizer
    assert pooling is not None
    prompt = prompt_of(pooling, body.prompt_name)
    add_special_tokens = body.add_special_tokens is not False
    texts = [body.inputs] if isinstance(body.inputs, str) else body.inputs

    async def chunks() -> AsyncIterator[bytes]:
        for index, given in enumerate(texts):
            text = (prompt + given).lower() if pooling.lower_case else prompt + given
            yield b",[" if index else b"[["
            separator = b""
            async for spans in tokenizer.spans(text, add_special_tokens=add_special_tokens):
                if spans:
                    yield separator + await call.offload.run(_serialised, call, spans)
                    separator = b","
            yield b"]"
            await asyncio.sleep(0)  # short texts are tokenised on the event loop
        yield b"]"

    return ChunkedJsonResponse(chunks())


@router.work("/decode", task=None, response_model=list[str])
async def decode(body: DecodeRequest, call: CurrentCall) -> Response:
    """A list of texts, even for a single list of ids."""
    require_some("ids", body.ids)
    return await call.offload.run(_decoded, call, body)


def _serialised(call: Call, spans: list[TokenSpan]) -> bytes:
    """Without the list's brackets."""
    special_texts = call.engine.tokenizer.special_texts
    tokens = [
        Token(id=each["id"], text=special_texts[each["id"]], special=True, start=None, stop=None)
        if not each["stop"] and each["id"] in special_texts
        else Token(**each, special=False)
        for each in spans
    ]
    return json_bytes(tokens)[1:-1]


def _decoded(call: Call, body: DecodeRequest) -> Response:
    lists: list[Any] = listed(body.ids)
    skip = body.skip_special_tokens is not False
    return JsonResponse(detokenized(call, "ids", lists, skip_special_tokens=skip))
