"""Answers questions about one input, as every API asks them. A call answers all, or none.

Each fork in a question's labels is a request for one token. Those that are admitted together find
each other in the scheduler, which computes their common prefix once.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from shoal_router.api.core.admission import require_task
from shoal_router.api.core.answer import Answer
from shoal_router.api.core.call import Call
from shoal_router.api.core.choices import Choices
from shoal_router.api.core.identity import Identity
from shoal_router.api.core.intake import memory_of_token_ids
from shoal_router.chat.content import Content, images_in, is_blank
from shoal_router.chat.decisions.labels import Fork, LabelTree, Speller, shared_length
from shoal_router.chat.decisions.questions import Decision, Question, chat_about, check_questions
from shoal_router.chat.prompt import ChatPrompt
from shoal_router.engine.validation import Prepared
from shoal_router.errors import ContextFull, Refused
from shoal_router.request import ImageSpan, Request, Task, TokenRules

# A call has at most this many requests at a time, with about this many tokens in all.
_WAVE_REQUESTS, _WAVE_TOKENS = 64, 2**20
_STAND_IN = "?"


@dataclass(frozen=True, kw_only=True)
class Decided:
    decisions: list[Decision]  # in the order of the questions
    prompt_tokens: int  # in which the input counts once
    cached_tokens: int
    identity: Identity


async def decide(
    call: Call, evidence: Content, questions: Sequence[Question], base: Request, *, background: bool
) -> Decided:
    """`base` has what the call's requests share: their model, adapter, salt and priority."""
    require_task(call.engine.info, Task.GENERATE)
    if is_blank(evidence):
        raise Refused("the input is empty: give the text or image to decide on", field="input")
    await call.offload.run(check_questions, questions)
    try:
        prompts = _Prompts(call)
        await prompts.build(evidence, questions)
        return await _Decider(call, prompts, base, background).decide(questions)
    except ContextFull as error:
        message = (
            f"the input and a question have at least {error.tokens} tokens, and the limit is "
            f"{error.limit} (--max-input-tokens): shorten them"
        )
        raise Refused(message, field="input") from None


class _Ending(NamedTuple):
    """How one question's prompt goes on from the shared tokens."""

    start: int
    ids: Sequence[int]
    images: Sequence[ImageSpan]

    @property
    def end(self) -> int:
        return self.start + len(self.ids)


class _Prompts:
    """Renders and tokenises the input once: before its only question, or a stand-in for many."""

    shared: ChatPrompt
    shared_ids: list[int]

    def __init__(self, call: Call) -> None:
        self._call = call
        self._reader = cache(call.image_reader)  # which reads each image once
        self.endings: list[_Ending] = []

    async def build(self, evidence: Content, questions: Sequence[Question]) -> None:
        if len(questions) > 1:
            await self._build_many(evidence, questions)
            return
        wording = await self._call.offload.run(questions[0].wording)
        self.shared, self.shared_ids = await self._tokenised(evidence, wording)
        self.endings.append(_Ending(len(self.shared_ids), (), self.shared.images))

    def ids(self, ending: _Ending, path: Sequence[int] = ()) -> list[int]:
        return [*self.shared_ids[: ending.start], *ending.ids, *path]

    async def _build_many(self, evidence: Content, questions: Sequence[Question]) -> None:
        self.shared, self.shared_ids = await self._tokenised(evidence, _STAND_IN)
        _, blank = await self._tokenised(_STAND_IN, _STAND_IN)
        for question in questions:
            wording = await self._call.offload.run(question.wording)
            ending = None if images_in(wording) else await self._spliced(wording, blank)
            self.endings.append(ending or await self._whole(evidence, wording))
        longest = max(self.endings, key=lambda each: each.end)
        await self._call.engine.token_ids(Request(id="", prompt=self.ids(longest)))  # must fit

    async def _spliced(self, wording: Content, blank: list[int]) -> _Ending | None:
        """From a prompt without the input. None if the template puts some of that later."""
        _, ids = await self._tokenised(_STAND_IN, wording)
        common = shared_length(ids, blank)
        start, images = len(self.shared_ids) - len(blank[common:]), self.shared.images
        if self.shared_ids[start:] != blank[common:] or (images and images[-1].end > start):
            return None
        return _Ending(start, ids[common:], images)

    async def _whole(self, evidence: Content, wording: Content) -> _Ending:
        prompt, ids = await self._tokenised(evidence, wording)
        start = await self._call.offload.run(shared_length, ids, self.shared_ids)
        return _Ending(start, ids[start:], prompt.images)

    async def _tokenised(self, evidence: Content, wording: Content) -> tuple[ChatPrompt, list[int]]:
        call = self._call
        prompt = await call.prompts.build(chat_about(evidence, wording), call.offload, self._reader)
        request = Request(id="", prompt=prompt.token_ids or prompt.text, add_special_tokens=False)
        return prompt, await call.engine.token_ids(request)


class _Asked(NamedTuple):
    ending: _Ending
    tree: LabelTree
    fork: Fork


class _Decider:
    def __init__(self, call: Call, prompts: _Prompts, base: Request, background: bool) -> None:
        self._call, self._prompts, self._base = call, prompts, base
        self._waits = background or len(prompts.endings) > 1
        self._longest = max(each.end for each in prompts.endings)
        self._wave = max(2, min(_WAVE_REQUESTS, _WAVE_TOKENS // self._longest))
        self._identity = Identity.of(base, call.config, call.engine.info)
        self._cached: list[int] = []  # of each request so far

    async def decide(self, questions: Sequence[Question]) -> Decided:
        call, endings, decisions = self._call, self._prompts.endings, list[Decision]()
        if len(questions) > 1:  # the input stands once in the call, but in every request
            held = min(self._wave, len(questions)) * self._longest
            await call.input.take_more(memory_of_token_ids(held))
        engine, quoter = call.engine, call.prompts.template.quoter
        speller = Speller(engine.tokenizer, quoter, self._prompts.shared, engine.eos_token_ids)
        for first in range(0, len(questions), self._wave):
            wave = slice(first, first + self._wave)
            trees = [await self._tree(speller, each) for each in questions[wave]]
            await self._answer_all(list(zip(endings[wave], trees, strict=True)))
            decisions += map(Decision, questions[wave], (tree.probabilities() for tree in trees))
        shared = min(each.start for each in endings)
        return Decided(
            decisions=decisions,
            prompt_tokens=shared + sum(each.end - shared for each in endings),
            cached_tokens=min([*self._cached, endings[0].end]) if self._cached else 0,
            identity=self._identity,
        )

    async def _tree(self, speller: Speller, question: Question) -> LabelTree:
        labels = [option.written for option in question.options]
        return await self._call.offload.run_on_thread(speller.tree, labels)

    async def _answer_all(self, trees: Sequence[tuple[_Ending, LabelTree]]) -> None:
        while asked := [_Asked(x, tree, fork) for x, tree in trees for fork in tree.take_forks()]:
            for first in range(0, len(asked), self._wave):
                await self._answer(asked[first : first + self._wave])

    async def _answer(self, wave: Sequence[_Asked]) -> None:
        prepared = [await self._prepare(each, index) for index, each in enumerate(wave)]
        choices = Choices.admit(self._call, prepared, 1, background=self._waits)
        self._waits, self._identity = True, choices.identity  # once begun, it is not refused
        for asked, answer in zip(wave, await choices.collect(), strict=True):
            self._cached.append(answer.finish.cached_tokens)
            asked.tree.answer(asked.fork, _logprobs(answer))
            await asyncio.sleep(0)

    async def _prepare(self, asked: _Asked, index: int) -> Prepared:
        tokens = asked.fork.tokens
        request = replace(
            self._base,
            id=f"{self._call.id}-{len(self._cached) + index}",
            prompt=self._prompts.ids(asked.ending, asked.fork.path),
            images=asked.ending.images,
            max_new_tokens=1,
            token_rules=TokenRules.of(tokens, ()),
            processed_logprobs=True,
        )
        prepared = await self._call.admission.prepare(request, background=self._waits)
        await asyncio.sleep(0)
        # --max-top-n-tokens bounds the size of responses, and these alternatives reach none.
        return replace(prepared, request=replace(prepared.request, top_n=len(tokens)))


def _logprobs(answer: Answer) -> dict[int, float]:
    return {each.id: each.logprob for each in answer.tokens[0].top if each.logprob is not None}
