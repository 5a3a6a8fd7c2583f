"""/v1/completions."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from fastapi import Response
from typing_extensions import TypedDict

from shoal_router.api.answer import Answer
from shoal_router.api.call import Call
from shoal_router.api.choices import Choices
from shoal_router.api.errors import ListTooLong
from shoal_router.api.http.errors import OpenAIErrorBody
from shoal_router.api.http.headers import compute_headers, timing_headers
from shoal_router.api.http.responses import LongJsonResponse, json_bytes
from shoal_router.api.http.routing import CurrentCall, work_router
from shoal_router.api.openai.envelope import (
    Envelope,
    Reason,
    envelope,
    reason_of,
    stream_choices,
    usage_of,
)
from shoal_router.api.openai.requests import CompletionRequest, completion_request
from shoal_router.engine.validation import Prepared
from shoal_router.errors import InvalidRequest, Refused
from shoal_router.request import Event, Finish, Token

MAX_LIST_CHOICES = 4096  # or --max-client-batch-size, if that is more

router = work_router("OpenAI", OpenAIErrorBody)


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float | None] | None]
    text_offset: list[int]


class CompletionChoice(TypedDict):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Reason | None


@router.post(
    "/v1/completions",
    response_model=Envelope[CompletionChoice],
    responses={200: {"content": {"text/event-stream": {}}}},
)
async def completions(body: CompletionRequest, call: CurrentCall) -> Response:
    """Continues a prompt, or each of a list. A list waits for room, and is never refused for it."""
    prompts, n, candidates = body.prompts(), body.n or 1, candidates_per_prompt(call, body)
    prepared = await _prepare(call, body, prompts, candidates)
    echoes = [await echo_of(call, each) if body.echo else "" for each in prepared]
    is_list = len(prompts) > 1
    choices = (
        Choices(call.engine, prepared, candidates)
        if is_list
        else call.admit(prepared[0], candidates)
    )

    def writer(index: int) -> _CompletionChoiceWriter:
        return _CompletionChoiceWriter(body, index, echoes[index // candidates])

    model = body.adapter(call) or call.engine.info.model_id
    response = envelope(f"cmpl-{call.id}", "text_completion", model, list[CompletionChoice]())
    headers = compute_headers(call.engine.info, prompts)
    if body.stream:
        lasting_writer = cache(writer)
        return stream_choices(
            call,
            body,
            choices,
            response,
            lambda index, event: [lasting_writer(index).piece(event)],
            headers,
            usage_on_finish=True,
        )

    written = await call.collect_as(choices, lambda i, answer: _Candidate.of(writer(i), answer))
    finishes = [each.finish for each in written]
    if candidates > n:
        groups = (written[i : i + candidates] for i in range(0, len(written), candidates))
        written = [each for group in groups for each in _best_first(group)[:n]]
    response["usage"] = usage_of(finishes, candidates)
    items = [(b'{"index":%d,' % index, each.fields) for index, each in enumerate(written)]
    return LongJsonResponse(response, "choices", items, headers | timing_headers(finishes))


class _Candidate(NamedTuple):
    """A whole choice, kept as JSON, which takes far less memory than its tokens do."""

    fields: bytes  # all that follows its index, which depends on its rank under `best_of`
    mean_logprob: float
    finish: Finish

    @classmethod
    def of(cls, writer: "_CompletionChoiceWriter", answer: Answer) -> "_Candidate":
        fields = {key: value for key, value in writer.whole(answer).items() if key != "index"}
        return cls(json_bytes(fields).removeprefix(b"{"), answer.mean_logprob, answer.finish)


def _best_first(candidates: Sequence[_Candidate]) -> list[_Candidate]:
    return sorted(candidates, key=lambda each: each.mean_logprob, reverse=True)


def candidates_per_prompt(call: Call, body: CompletionRequest) -> int:
    """How many to generate for each prompt."""
    n = body.n or 1
    if body.best_of is None or body.best_of in (1, n):
        return n
    limit = call.config.max_best_of
    if not n < body.best_of <= limit:
        raise Refused(
            f"`best_of` is {body.best_of}, and must be at least `n` ({n}) "
            f"and at most {limit} (--max-best-of)"
        )
    if body.stream:
        raise Refused("`best_of` above `n` cannot be streamed")
    return body.best_of


async def _prepare(
    call: Call, body: CompletionRequest, prompts: Sequence[str | list[int]], copies: int
) -> list[Prepared]:
    """Checks every prompt before any starts: this route has no way to fail one alone."""
    call.check_list("prompt", len(prompts))
    limit = max(MAX_LIST_CHOICES, call.config.max_client_batch_size)
    if (total := len(prompts) * copies) > limit:
        raise ListTooLong(
            f"the prompts times `n` make {total} choices, and the limit is {limit}: "
            "split the list, or raise --max-client-batch-size"
        )
    request = await call.offload.run(completion_request, call, body)
    if len(prompts) == 1:
        return [await call.prepare(replace(request, prompt=prompts[0]))]
    prepared = []
    for index, prompt in enumerate(prompts):
        item = replace(request, id=f"{call.id}-{index}", prompt=prompt)
        try:
            prepared.append(await call.prepare(item, background=True))
        except InvalidRequest as error:
            error.args = (f"prompt {index}: {error}",)
            raise
        await asyncio.sleep(0)
    return prepared


async def echo_of(call: Call, prepared: Prepared) -> str:
    """The prompt as the model reads it."""
    if isinstance(prepared.request.prompt, str) and prepared.request.truncate is None:
        return prepared.request.prompt
    decode = call.engine.tokenizer.backend.decode
    return str(await call.offload.run(decode, prepared.token_ids, skip_special_tokens=False))


class _CompletionChoiceWriter:
    """Writes one choice, whole or piece by piece. The echo goes before the first piece."""

    def __init__(self, body: CompletionRequest, index: int, echo: str) -> None:
        self._with_logprobs = body.logprobs is not None
        self._shows_special = body.skip_special_tokens is False
        self._index = index
        self._echo = echo
        self._offset = 0

    def piece(self, event: Event) -> CompletionChoice:
        tokens = (event.token,) if event.token else ()
        return self._choice(event.text, event.prefill, tokens, event.finish)

    def whole(self, answer: Answer) -> CompletionChoice:
        return self._choice(answer.text, answer.prefill, answer.tokens, answer.finish)

    def _choice(
        self, text: str, prefill: Sequence[Token], tokens: Sequence[Token], finish: Finish | None
    ) -> CompletionChoice:
        echo, self._echo = self._echo, ""
        return {
            "index": self._index,
            "text": echo + text,
            "logprobs": self._logprobs(echo, prefill, tokens) if self._with_logprobs else None,
            "finish_reason": reason_of(finish.reason) if finish else None,
        }

    def _logprobs(
        self, echo: str, prefill: Sequence[Token], tokens: Sequence[Token]
    ) -> CompletionLogprobs:
        offsets, in_echo = [], 0
        for token in prefill:
            offsets.append(in_echo)
            # A BOS that the tokenizer added is not in the echo, and so takes up no text.
            if not token.special or echo.startswith(token.text, in_echo):
                in_echo += len(token.text)
        self._offset += len(echo)
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(token.text) if self._shows_special or not token.special else 0
        listed = (*prefill, *tokens)
        return {
            "tokens": [token.text for token in listed],
            "token_logprobs": [token.logprob for token in listed],
            "top_logprobs": [_top(token) for token in listed],
            "text_offset": offsets,
        }


def _top(token: Token) -> dict[str, float | None] | None:
    """The alternatives and the token itself. Of two with equal text, the likelier is kept."""
    if token.logprob is None:
        return None
    top: dict[str, float | None] = {}
    for each in (*token.top, token):
        top.setdefault(each.text, each.logprob)
    return top
