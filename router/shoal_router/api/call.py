"""One HTTP request or gRPC call, and the generations that it runs.

A call owns every generation that it admits, and `close` cancels those still running. So however
the call ends (an answer, an error, a disconnect, a deadline), nothing outlives it.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from shoal_router.api.answer import Answer
from shoal_router.api.errors import ListTooLong
from shoal_router.api.sampling import SEED_RANGE
from shoal_router.chat.prompt import PromptBuilder
from shoal_router.config import RouterConfig
from shoal_router.engine.engine import Engine
from shoal_router.engine.generation import Generation
from shoal_router.engine.validation import Prepared
from shoal_router.errors import Refused, RequestError
from shoal_router.request import Event, Finish, Request

if TYPE_CHECKING:
    from shoal_router.api.tracing import Trace

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

# A generation that is already running, or a request to admit in the background when its turn comes.
Runnable = Generation | Prepared


class Call:
    def __init__(
        self,
        name: str,
        config: RouterConfig,
        engine: Engine,
        prompts: PromptBuilder,
        trace: "Trace | None",
    ) -> None:
        self.id = secrets.token_hex(12)
        self.config = config
        self.engine = engine
        self.prompts = prompts
        self._name = name
        self._trace = trace
        self._started = time.monotonic()
        self._outcome = "ok"
        self._prompt_tokens = self._generated_tokens = 0
        self._open: set[Generation] = set()

    def reserving_slot(self, *, background: bool = False) -> AbstractContextManager[None]:
        """Reserves a request slot, or raises Overloaded. Background work waits for one later."""
        return nullcontext() if background else self.engine.reserving_slot()

    async def prepare(
        self, request: Request, copies: int = 1, *, background: bool = False
    ) -> list[Prepared]:
        """Copy i of a seeded request takes seed + i, so that copies differ and each replays."""
        with self.reserving_slot(background=background):
            prepared = [await self.engine.prepare(request)]
        for copy in range(1, copies):
            await asyncio.sleep(0)
            seed = None if request.seed is None else (request.seed + copy) % SEED_RANGE
            again = replace(
                request, id=f"{request.id}.{copy}", prompt=prepared[0].token_ids, seed=seed
            )
            prepared.append(await self.engine.prepare(again))
        return prepared

    async def start(
        self, request: Request, copies: int = 1, *, background: bool = False
    ) -> list[Generation]:
        prepared = await self.prepare(request, copies, background=background)
        return await self.admit(prepared, background=background)

    async def admit(
        self, prepared: Sequence[Prepared], *, background: bool = False
    ) -> list[Generation]:
        if background:
            generations = await self.engine.admit_background(*prepared)
        else:
            generations = self.engine.admit(*prepared)
        self._open.update(generations)
        return generations

    async def collect(self, runnables: Sequence[Runnable]) -> list[Answer]:
        async def collect_one(_: int, runnable: Runnable) -> Answer:
            generation = await self._running(runnable)
            answer = Answer.join(await generation.collect())
            self._finished(generation, answer.finish)
            return answer

        return await self._each(runnables, collect_one)

    async def stream(
        self, runnables: Sequence[Runnable], on_event: Callable[[int, Event], Awaitable[None]]
    ) -> None:
        """Passes on each event with the index of its generation. Generations interleave."""

        async def stream_one(index: int, runnable: Runnable) -> None:
            with await self._running(runnable) as generation:
                async for event in generation:
                    if event.finish:
                        self._finished(generation, event.finish)
                    await on_event(index, event)

        await self._each(runnables, stream_one)

    def check_list(self, name: str, length: int) -> None:
        if length > (limit := self.config.max_client_batch_size):
            raise ListTooLong(
                f"`{name}` has {length} items, and the limit is {limit}: "
                "split the list, or raise --max-client-batch-size"
            )

    async def run_list(
        self, items: Sequence[Item], answer: Callable[[str, Item], Awaitable[Result]]
    ) -> list[Result | RequestError]:
        """Runs `answer(request id, item)` for each item. One that fails gives its error."""
        self.check_list("requests", len(items))

        async def answer_one(index: int, item: Item) -> Result | RequestError:
            try:
                return await answer(f"{self.id}-{index}", item)
            except RequestError as error:
                self._count(error)
                return error.with_traceback(None)

        return await self._each(items, answer_one)

    def report(self, error: BaseException) -> None:
        """Records the kind of error that ended this call. Its message may quote the prompt."""
        if isinstance(error, RequestError):
            self._count(error)
            self._outcome = error.error_type
        else:
            self._outcome = "cancelled" if isinstance(error, asyncio.CancelledError) else "bug"
        if self._trace:
            self._trace.fail(self._outcome)

    def close(self) -> None:
        for generation in self._open:
            generation.close()
        if self._trace:
            self._trace.end(self.id)
        logger.info(
            "%s: %s in %.3f s, %d prompt and %d generated tokens",
            self._name,
            self._outcome,
            time.monotonic() - self._started,
            self._prompt_tokens,
            self._generated_tokens,
            extra={"request_id": self.id},
        )

    async def _each(
        self, items: Sequence[Item], work: Callable[[int, Item], Awaitable[Result]]
    ) -> list[Result]:
        """Runs `work` on each item, as many at once as there are slots. One error ends them all."""
        if len(items) == 1:
            return [await work(0, items[0])]
        results: dict[int, Result] = {}
        waiting = enumerate(items)

        async def worker() -> None:
            for index, item in waiting:
                results[index] = await work(index, item)
                await asyncio.sleep(0)  # a refused item never waits, and must not hog the loop

        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(min(len(items), self.engine.info.max_concurrent_requests)):
                    workers.create_task(worker())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [results[index] for index in range(len(items))]

    async def _running(self, runnable: Runnable) -> Generation:
        if isinstance(runnable, Prepared):
            [runnable] = await self.admit([runnable], background=True)
        return runnable

    def _finished(self, generation: Generation, finish: Finish) -> None:
        self._open.discard(generation)
        self._prompt_tokens += finish.prompt_tokens
        self._generated_tokens += finish.generated_tokens
        if self._trace:
            self._trace.add_generation(generation.prepared.request.id, finish)

    def _count(self, error: RequestError) -> None:
        if isinstance(error, Refused):
            self.engine.metrics.count_refusal(error.metric_label)
