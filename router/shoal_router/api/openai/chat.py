"""/v1/chat/completions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, NotRequired

from fastapi import Response
from typing_extensions import TypedDict

from shoal_router.api.answer import Answer
from shoal_router.api.call import Call
from shoal_router.api.http.errors import OpenAIErrorBody
from shoal_router.api.http.headers import compute_headers, timing_headers
from shoal_router.api.http.responses import JsonResponse
from shoal_router.api.http.routing import CurrentCall, work_router
from shoal_router.api.openai.requests import ChatRequest
from shoal_router.api.openai.responses import (
    Choice,
    Envelope,
    Reason,
    envelope,
    reason_of,
    stream_choices,
    usage_of,
)
from shoal_router.api.sampling import with_sampling
from shoal_router.chat.conversation import ToolCall
from shoal_router.chat.prompt import ChatPrompt
from shoal_router.chat.reply import CallDelta
from shoal_router.request import Event, Finish, Request, Token

router = work_router("OpenAI", OpenAIErrorBody)


class TopLogprob(TypedDict):
    token: str
    logprob: float | None
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]


class ReplyFunction(TypedDict):
    name: str
    arguments: str


class ReplyToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: ReplyFunction


class Reply(TypedDict):
    role: Literal["assistant"]
    content: str | None
    tool_calls: NotRequired[list[ReplyToolCall]]


class ChatChoice(TypedDict):
    index: int
    message: Reply
    logprobs: ChatLogprobs | None
    finish_reason: Reason


@router.post(
    "/v1/chat/completions",
    response_model=Envelope[ChatChoice],
    responses={200: {"content": {"text/event-stream": {}}}},
)
async def chat_completions(body: ChatRequest, call: CurrentCall) -> Response:
    """Writes the assistant's next message, or continues its last."""
    chat, n = body.chat(), body.n or 1
    with call.reserving_slot():
        prompt = await call.chat_prompt(chat)
    generations = await call.start(prompt.apply(_request(call, body)), n)
    writers = [_ChatChoiceWriter(body, index, prompt) for index in range(n)]
    headers = compute_headers(call.engine.info, [prompt.text])

    def wrap(kind: str, choices: list[Choice]) -> Envelope[Choice]:
        model = call.engine.info.model_id if body.model in (None, "", "tgi") else str(body.model)
        wrapped = envelope(f"chatcmpl-{call.id}", kind, model, choices)
        if body.truncate is not None:
            wrapped["dropped_messages"] = prompt.dropped_messages
        return wrapped

    if body.stream:
        blank = wrap("chat.completion.chunk", list[object]())
        return stream_choices(
            call, body, generations, blank, lambda i, event: writers[i].pieces(event), headers
        )
    answers = await call.collect(generations)
    finishes = [answer.finish for answer in answers]
    response = wrap("chat.completion", list(map(_ChatChoiceWriter.whole, writers, answers)))
    response["usage"] = usage_of(finishes, n)
    return JsonResponse(response, headers=headers | timing_headers(finishes))


def _request(call: Call, body: ChatRequest) -> Request:
    request = with_sampling(body.request(call), asked=None, otherwise=True, model=call.engine.info)
    if body.max_completion_tokens is not None:
        request = replace(request, max_new_tokens=body.max_completion_tokens)
    return replace(request, top_n=body.top_logprobs or 0)


class _ChatChoiceWriter:
    """Writes one choice, whole or piece by piece."""

    def __init__(self, body: ChatRequest, index: int, prompt: ChatPrompt) -> None:
        self._with_logprobs = bool(body.logprobs)
        self._with_tools = prompt.tool_use is not None
        self._index = index
        self._reply = prompt.reply_parser()
        self._started = False

    def whole(self, answer: Answer) -> ChatChoice:
        self._reply.feed(answer.text, last=True)
        message: Reply = {"role": "assistant", "content": self._reply.text}
        if calls := self._reply.calls:
            message["content"] = self._reply.text or None
            message["tool_calls"] = [_tool_call(call) for call in calls]
        return {
            "index": self._index,
            "message": message,
            "logprobs": self._logprobs(answer.tokens),
            "finish_reason": self._reason(answer.finish),
        }

    def pieces(self, event: Event) -> Iterator[dict[str, object]]:
        """The chunks for one event, in the form that OpenAI's clients can accumulate.

        Those clients concatenate every string field, so the role and a call's id are sent only
        once. They count the first chunk's logprobs twice, so that chunk holds only the role.
        """
        if not self._started:
            self._started = True
            yield self._chunk({"role": "assistant", "content": None if self._with_tools else ""})
        parsed = self._reply.feed(event.text, last=event.finish is not None)
        delta: dict[str, object] = {}
        if parsed.text or not self._with_tools:
            delta["content"] = parsed.text
        if parsed.calls:
            delta["tool_calls"] = [_call_delta(call) for call in parsed.calls]
        if delta or event.finish or self._with_logprobs:
            logprobs = self._logprobs((event.token,) if event.token else ())
            yield self._chunk(delta, logprobs, self._reason(event.finish) if event.finish else None)

    def _chunk(
        self, delta: object, logprobs: ChatLogprobs | None = None, reason: Reason | None = None
    ) -> dict[str, object]:
        return {"index": self._index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}

    def _reason(self, finish: Finish) -> Reason:
        return "tool_calls" if self._reply.ends_in_calls(finish.reason) else reason_of(finish)

    def _logprobs(self, tokens: Sequence[Token]) -> ChatLogprobs | None:
        if not self._with_logprobs:
            return None
        return {
            "content": [
                {**_logprob(token), "top_logprobs": [_logprob(top) for top in token.top]}
                for token in tokens
            ]
        }


def _logprob(token: Token) -> TopLogprob:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.text.encode())}


def _tool_call(call: ToolCall) -> ReplyToolCall:
    function = ReplyFunction(name=call.name, arguments=call.arguments)
    return {"id": call.id, "type": "function", "function": function}


def _call_delta(delta: CallDelta) -> dict[str, object]:
    if delta.opens:
        return {"index": delta.index, **_tool_call(replace(delta.opens, arguments=delta.arguments))}
    return {"index": delta.index, "function": {"arguments": delta.arguments}}
