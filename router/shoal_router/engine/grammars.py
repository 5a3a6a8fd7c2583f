"""Checks each grammar once, and compiles it afresh for each sequence, off the event loop.

A grammar that is known never waits behind a new one, nor a cheap one behind a costly one. So there
are four queues: cheap and costly, for checking and for compiling. A new grammar starts in the
cheap queue, and moves to the costly one if its trial runs out of time there. Each queue is in order
of priority.

An agent sends the same grammar in each turn. So when the engine falls idle after a grammar that has
been used before, a *spare* is compiled for the next sequence.
"""

import asyncio
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import ParamSpec, TypeVar

from shoal_router.errors import InvalidRequest, Overloaded, Unavailable
from shoal_router.info import EngineInfo
from shoal_router.request import Grammar
from shoal_router.text.grammar import Constraint, GrammarCompiler
from shoal_router.text.grammar_limits import MAX_GRAMMAR_CHARACTERS
from shoal_router.text.grammar_source import is_too_long, parts_of, schema_of, translations
from shoal_router.text.grammar_trial import MAX_COMPILE_BYTES, TrialRunner
from shoal_router.text.tokenizer import require_unicode
from shoal_router.turns import Turns

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

CHEAP_SECONDS = 0.05
MAX_COMPILE_SECONDS = 2
_SPARES = 4
_CHEAP_CHARACTERS = 32_768
_REMEMBERED_CHARACTERS = 16_000_000
_ENTRY_CHARACTERS = 1000  # what remembering a grammar costs beside its text
# The compiler recurses through a schema's references. A schema that compiled in the trial process
# must not overflow a thread's stack here. Unused stack takes no physical memory.
_STACK_BYTES = 256 * 2**20


@dataclass(frozen=True, eq=False)
class CheckedGrammar:
    """Requests with one grammar and one `cache_salt` share this object."""

    source: str = field(repr=False)  # in llguidance's form
    cheap: bool


@dataclass
class _Check:
    task: "asyncio.Task[CheckedGrammar | str]"
    callers: int = 0


class GrammarThreads(ThreadPoolExecutor):
    """Threads with stacks that are large enough for llguidance."""

    def submit(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        usual = threading.stack_size(_STACK_BYTES)  # a job starts a thread if none is idle
        try:
            return super().submit(work, *args, **kwargs)
        finally:
            threading.stack_size(usual)


class _Queue:
    """One thread, so that the choices of a request are compiled, and so start, in their order."""

    def __init__(self, name: str) -> None:
        self.thread = GrammarThreads(1, name)
        self.thread.submit(int)  # starts it
        self._turns = Turns()

    async def run(self, work: Callable[[], T], priority: int) -> T:
        async with self._turns.turn(priority):
            return await asyncio.wrap_future(self.thread.submit(work))


class _Tier:
    """The threads and the trial process for grammars up to one cost."""

    def __init__(self, name: str, cpu_seconds: float) -> None:
        self.trials = TrialRunner(cpu_seconds)
        self.checking = _Queue(f"check-{name}-grammar")
        self.compiling = _Queue(f"compile-{name}-grammar")

    def close(self) -> None:
        for queue in (self.checking, self.compiling):
            queue.thread.shutdown(wait=False, cancel_futures=True)
        self.trials.close()


class Grammars:
    def __init__(self, compiler: GrammarCompiler, info: EngineInfo) -> None:
        self._compiler = compiler
        self._info = info
        self._cheap = _Tier("cheap", CHEAP_SECONDS)
        self._costly = _Tier("costly", MAX_COMPILE_SECONDS)
        # A checked grammar or the reason for its refusal, least recently used first.
        self._verdicts: OrderedDict[Grammar, CheckedGrammar | str] = OrderedDict()
        self._remembered_characters = 0
        self._checks: dict[Grammar, _Check] = {}
        # Those that were used last, oldest first.
        self._spares: OrderedDict[CheckedGrammar, asyncio.Future[Constraint] | None] = OrderedDict()

    async def check(self, grammar: Grammar, priority: int, *, background: bool) -> CheckedGrammar:
        """Raises InvalidRequest, Unavailable, or (unless `background`) Overloaded."""
        for part in parts_of(grammar):
            if is_too_long(part):
                raise InvalidRequest(
                    f"a grammar must have at most {MAX_GRAMMAR_CHARACTERS} characters, "
                    f"but this has {len(part.source)}",
                    field="grammar",
                )
            require_unicode("the grammar", part.source)
        if grammar in self._verdicts:
            self._verdicts.move_to_end(grammar)
            verdict = self._verdicts[grammar]
        else:
            verdict = await self._join_check(grammar, priority, background)
        if isinstance(verdict, str):
            raise InvalidRequest(verdict, field="grammar")
        return verdict

    def compile(self, grammar: CheckedGrammar, priority: int = 0) -> asyncio.Future[Constraint]:
        if spare := self._spares.get(grammar):
            self._spares[grammar] = None
            return spare
        tier = self._cheap if grammar.cheap else self._costly
        work = partial(self._compile, grammar.source)
        return asyncio.create_task(tier.compiling.run(work, priority))

    def prepare_spare(self, grammar: CheckedGrammar) -> None:
        """Call it when the engine's last sequence has ended."""
        is_repeated = grammar.cheap and grammar in self._spares
        self._spares[grammar] = self.compile(grammar) if is_repeated else None
        self._spares.move_to_end(grammar)
        if len(self._spares) > _SPARES and (dropped := self._spares.popitem(last=False)[1]):
            dropped.cancel()

    def close(self) -> None:
        for spare in filter(None, self._spares.values()):
            spare.cancel()
        self._cheap.close()
        self._costly.close()

    async def _join_check(
        self, grammar: Grammar, priority: int, background: bool
    ) -> CheckedGrammar | str:
        """Requests with one grammar share its check, which is dropped if they all go away."""
        if grammar not in self._checks:
            if len(self._checks) >= self._info.max_concurrent_requests and not background:
                raise Overloaded(
                    f"{len(self._checks)} new grammars are waiting to be compiled "
                    "(--max-concurrent-requests): try again later"
                )
            self._checks[grammar] = _Check(asyncio.create_task(self._check(grammar, priority)))
        check = self._checks[grammar]
        check.callers += 1
        try:
            return await asyncio.shield(check.task)
        finally:
            check.callers -= 1
            if not check.callers:
                self._checks.pop(grammar).task.cancel()

    async def _check(self, grammar: Grammar, priority: int) -> CheckedGrammar | str:
        verdict = None
        is_short = _characters(grammar) <= _CHEAP_CHARACTERS
        try:
            for tier in (self._cheap, self._costly) if is_short else (self._costly,):
                if verdict := await tier.checking.run(partial(self._try, grammar, tier), priority):
                    break
        except OSError as error:
            logger.error("A new grammar cannot be checked: %s", error)
            raise Unavailable(f"a new grammar cannot be checked now ({error})") from None
        verdict = verdict or (
            f"the grammar takes over {MAX_COMPILE_SECONDS} s or {MAX_COMPILE_BYTES >> 30} GiB "
            "to compile: simplify it"
        )
        self._remember(grammar, verdict)
        return verdict

    def _try(self, grammar: Grammar, tier: _Tier) -> CheckedGrammar | str | None:
        """None if the grammar costs more than this tier allows.

        A schema that does not compile has costly work ahead: to find out which part is at fault.
        """
        quick, reason = tier is self._cheap, None
        try:
            for source in translations(grammar, quick=quick):
                reason = None
                if tier.trials.is_affordable(self._compiler.for_trial(source)):
                    try:
                        return self._checked(source)
                    except ValueError as error:
                        reason = None if quick and schema_of(grammar) else str(error)
        except ValueError as error:
            reason = str(error)
        return None if reason is None else f"the grammar is not valid: {reason}"

    def _checked(self, source: str) -> CheckedGrammar:
        started = time.thread_time()
        self._compiler.compile(source, self._info.vocab_size)
        return CheckedGrammar(source, cheap=time.thread_time() - started < CHEAP_SECONDS)

    def _compile(self, source: str) -> Constraint:
        info = self._info
        return self._compiler.compile(source, info.vocab_size, drafts=info.speculate > 0)

    def _remember(self, grammar: Grammar, verdict: CheckedGrammar | str) -> None:
        self._verdicts[grammar] = verdict
        self._remembered_characters += _cost_to_remember(grammar, verdict)
        while self._remembered_characters > _REMEMBERED_CHARACTERS:
            self._remembered_characters -= _cost_to_remember(*self._verdicts.popitem(last=False))


def _characters(grammar: Grammar) -> int:
    return sum(len(part.source) for part in parts_of(grammar))


def _cost_to_remember(grammar: Grammar, verdict: CheckedGrammar | str) -> int:
    """A short schema may have a long translation."""
    translated = len(verdict if isinstance(verdict, str) else verdict.source)
    return max(_characters(grammar), translated) + _ENTRY_CHARACTERS
