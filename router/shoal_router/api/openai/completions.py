"""/v1/completions."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from fastapi import Response
from typing_extensions import TypedDict

from shoal_router.api.answer import Answer, best_first
from shoal_router.api.call import Call, Runnable
from shoal_router.api.errors import ListTooLong
from shoal_router.api.http.errors import OpenAIErrorBody
from shoal_router.api.http.headers import compute_headers, timing_headers
from shoal_router.api.http.responses import JsonResponse
from shoal_router.api.http.routing import CurrentCall, work_router
from shoal_router.api.openai.requests import CompletionRequest
from shoal_router.api.openai.responses import (
    Envelope,
    Reason,
    envelope,
    reason_of,
    stream_choices,
    usage_of,
)
from shoal_router.api.sampling import with_sampling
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
    prompts, n, candidates = body.prompts(), body.n or 1, _candidates(call, body)
    prepared = await _prepare(call, body, prompts, candidates)
    echoes = [await _echo(call, each) if body.echo else "" for each in prepared[::candidates]]
    writers = [_CompletionChoiceWriter(body, i, echoes[i // n]) for i in range(len(prompts) * n)]
    runnables: Sequence[Runnable] = prepared if len(prompts) > 1 else await call.admit(prepared)

    model = body.adapter(call) or call.engine.info.model_id
    response = envelope(f"cmpl-{call.id}", "text_completion", model, list[CompletionChoice]())
    headers = compute_headers(call.engine.info, prompts)
    if body.stream:
        return stream_choices(
            call,
            body,
            runnables,
            response,
            lambda i, e: [writers[i].piece(e)],
            headers,
            usage_on_finish=True,
        )

    answers = await call.collect(runnables)
    finishes = [answer.finish for answer in answers]
    if candidates > n:
        groups = (answers[i : i + candidates] for i in range(0, len(answers), candidates))
        answers = [answer for group in groups for answer in best_first(group)[:n]]
    for writer, answer in zip(writers, answers, strict=True):
        response["choices"].append(writer.whole(answer))
        await asyncio.sleep(0)  # a long list with logprobs would hold up every stream
    response["usage"] = usage_of(finishes, candidates)
    return JsonResponse(response, headers=headers | timing_headers(finishes))


def _candidates(call: Call, body: CompletionRequest) -> int:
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
        raise ListTooLong(f"the prompts times `n` make {total} choices, and the limit is {limit}")
    request = replace(
        with_sampling(body.request(call), asked=None, otherwise=True),
        top_n=body.logprobs or 0,
        prompt_logprobs=bool(body.echo) and body.logprobs is not None,
    )
    if len(prompts) == 1:
        return await call.prepare(replace(request, prompt=prompts[0]), copies)
    prepared = []
    for index, prompt in enumerate(prompts):
        item = replace(request, id=f"{call.id}-{index}", prompt=prompt)
        try:
            prepared += await call.prepare(item, copies, background=True)
        except InvalidRequest as error:
            raise InvalidRequest(f"prompt {index}: {error}") from None
        await asyncio.sleep(0)
    return prepared


async def _echo(call: Call, prepared: Prepared) -> str:
    """The prompt as the model reads it."""
    if isinstance(prepared.request.prompt, str) and prepared.request.truncate is None:
        return prepared.request.prompt
    decode = call.engine.tokenizer.backend.decode
    return str(await asyncio.to_thread(decode, prepared.token_ids, skip_special_tokens=False))


class _CompletionChoiceWriter:
    """Writes one choice, whole or piece by piece. The echo goes before the first piece."""

    def __init__(self, body: CompletionRequest, index: int, echo: str) -> None:
        self._with_logprobs = body.logprobs is not None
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
            "finish_reason": reason_of(finish) if finish else None,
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
            self._offset += 0 if token.special else len(token.text)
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
