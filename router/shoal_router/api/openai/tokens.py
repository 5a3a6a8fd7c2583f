"""vLLM's /detokenize, and its bodies on /tokenize, which TGI and TEI have too."""

from dataclasses import replace
from typing import Annotated

from fastapi import Response
from pydantic import Field, Tag
from typing_extensions import TypedDict

from shoal_router.api.core.call import Call
from shoal_router.api.http.responses import JsonResponse
from shoal_router.api.http.routing import CurrentCall, WorkRouter
from shoal_router.api.openai.errors import openai_errors
from shoal_router.api.openai.foreign_ids import refuse_foreign_name
from shoal_router.api.openai.requests import ChatRequest
from shoal_router.api.shared.chat import chat_token_ids
from shoal_router.api.shared.fields import Body, Items, fields_of
from shoal_router.api.shared.model_names import named_model
from shoal_router.api.shared.tokens import detokenized
from shoal_router.chat.conversation import Chat

router = WorkRouter("Tokens", openai_errors())

_TOKEN_STRS = "Also list each token as the vocabulary spells it."


class TokenizePrompt(Body):
    model: str | None = None
    prompt: str
    add_special_tokens: bool | None = Field(None, description="The default is true.")
    return_token_strs: bool | None = Field(None, description=_TOKEN_STRS)


class TokenizeChat(ChatRequest):
    """With `add_generation_prompt` false, the last message is closed and no reply is opened."""

    return_token_strs: bool | None = Field(None, description=_TOKEN_STRS)

    def chat(self) -> Chat:
        if self.add_generation_prompt is not False or self.continue_final_message:
            return super().chat()
        unset = {"add_generation_prompt": None, "continue_final_message": None}
        return replace(self.model_copy(update=unset).chat(), is_finished=True)


VllmTokenize = Annotated[TokenizePrompt, Tag("<prompt>")] | Annotated[TokenizeChat, Tag("<chat>")]


class TokenList(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str | None] | None


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: Items[int]


class Detokenized(TypedDict):
    prompt: str


def tokenize_form(body: object) -> str:
    """The tag of a body of /tokenize. TGI's and TEI's is `<inputs>`."""
    fields = fields_of(body)
    if "inputs" in fields or not fields.keys() & {"prompt", "messages"}:
        return "<inputs>"
    return "<chat>" if "messages" in fields else "<prompt>"


async def list_tokens(body: TokenizePrompt | TokenizeChat, call: Call) -> Response:
    tokenizer = call.engine.tokenizer
    if isinstance(body, TokenizeChat):
        ids = await chat_token_ids(call, body)
    else:
        named_model(call, body.model)  # refuses an unknown one
        adds = body.add_special_tokens is not False
        ids = await tokenizer.encode(body.prompt, add_special_tokens=adds)

    def respond() -> Response:
        spelt = [tokenizer.backend.id_to_token(x) for x in ids] if body.return_token_strs else None
        length = call.engine.info.max_total_tokens
        return JsonResponse(
            TokenList(count=len(ids), max_model_len=length, tokens=ids, token_strs=spelt)
        )

    return await call.offload.run(respond)


@router.work("/detokenize", task=None, response_model=Detokenized)
async def detokenize(body: DetokenizeRequest, call: CurrentCall) -> Response:
    """The text of these tokens, special ones included."""
    refuse_foreign_name(call, body.model, "tokens", [body.tokens], "leave `model` out")

    def respond() -> Response:
        [text] = detokenized(call, "tokens", [body.tokens])
        return JsonResponse(Detokenized(prompt=text))

    return await call.offload.run(respond)
