"""All that the APIs use: prepare a request, admit it, read its events."""

import asyncio
import logging
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Self

from shoal_common.progress import Progress
from shoal_router.config import RouterConfig
from shoal_router.engine.adapters import Adapters, check_lora_root
from shoal_router.engine.admission import RequestSlots, slot_rank
from shoal_router.engine.generation import Generation
from shoal_router.engine.grammars import Grammars
from shoal_router.engine.job import Job
from shoal_router.engine.limits import cost_model, kv_cache, tile_cache
from shoal_router.engine.recovery import OnShardFailure, Recovery
from shoal_router.engine.shared import Shared
from shoal_router.engine.startup import Started, start_up
from shoal_router.engine.step_loop import StepLoop
from shoal_router.engine.token_rules import RuleCompiler
from shoal_router.engine.validation import Prepared, Validator
from shoal_router.errors import Overloaded, RequestError, RouterError, Unavailable, of_model
from shoal_router.metrics import Metrics
from shoal_router.metrics.gateways import GatewayGauges
from shoal_router.request import Request, Task
from shoal_router.scheduling.scheduler import Scheduler
from shoal_router.scheduling.speculation.drafter import Drafters

logger = logging.getLogger(__name__)

_STOPPING = "the server is stopping"


class Engine:
    """Use it only on the event loop that started it.

        prepared = await engine.prepare(request)
        [generation] = engine.admit(prepared)
        with generation:
            async for event in generation: ...

    It keeps every tgi_request_* and tgi_batch_* metric, and counts each request that it prepares.
    """

    @classmethod
    async def start(
        cls,
        config: RouterConfig,
        on_shard_failure: OnShardFailure,
        progress: Progress | None = None,
        shared: Shared | None = None,
    ) -> Self:
        """Waits for the shards and warms them up. Raises RouterError. May be cancelled."""
        with ExitStack() as owned:
            shared = shared or owned.enter_context(closing(Shared(config.validation_workers)))
            check_lora_root(config)
            started = await start_up(config, shared, progress or Progress(""))
            return cls(config, started, shared, on_shard_failure, owned.pop_all())

    def __init__(
        self,
        config: RouterConfig,
        started: Started,
        shared: Shared,
        on_shard_failure: OnShardFailure,
        owned: ExitStack,
    ) -> None:
        self.info = info = started.info
        self.tokenizer = started.text.tokenizer
        self.eos_token_ids = started.text.generation.eos_token_ids
        self._text = started.text
        self._shared, self._owned = shared, owned
        self.offloader = shared.offloader
        compiler = started.text.grammars
        self._grammars = compiler if isinstance(compiler, str) else Grammars(compiler, info)
        wants_grammars = Task.GENERATE in info.tasks and not config.disable_grammar_support
        if wants_grammars and isinstance(compiler, str):
            logger.warning("Grammars will be refused, as %s", compiler)
        parameters = started.group.infos[0].parameters
        self._validator = Validator(config, info, parameters, started.text, self._grammars)
        self._rules = RuleCompiler(self.tokenizer, info.vocab_size, self.offloader)
        self.cache_resets = shared.cache_resets
        self._slots = RequestSlots(config.max_concurrent_requests)
        self._refusal: str | None = None  # why nothing more is admitted

        self._indexing = ThreadPoolExecutor(1, "text-index")
        self._drafters = Drafters(self._indexing, share_text=info.prefix_caching)

        warm = started.warm
        scheduler = Scheduler(
            started.step_limits,
            kv_cache(warm, info),
            cost_model(warm),
            warm.draft_model,
            tile_cache(warm, info),
        )
        self.adapters = Adapters(config, started.group)
        self._scheduler, self._block_size = scheduler, warm.block_size
        self._open_jobs: set[Job] = set()
        self._generated_tokens = 0  # by the jobs that have ended
        self._model_name = config.model_names[0]
        self.metrics = self._create_metrics(scheduler, warm.block_size)
        self._step_loop = StepLoop(
            scheduler,
            self.metrics,
            steps_in_flight=info.steps_in_flight,
            step_timeout=config.step_timeout,
            on_end=self._on_end,
        )
        shared.busy_checks.add(self._is_busy)
        self._recovery = Recovery(
            config,
            started,
            scheduler,
            self._step_loop,
            self.adapters,
            self.metrics,
            on_shard_failure,
        )
        self._running = asyncio.create_task(self._run())

    @contextmanager
    def reserving_slot(self) -> Iterator[None]:
        """Reserves a request slot during brief work before admission. Raises Overloaded."""
        with ExitStack() as reservation:
            try:
                reservation.enter_context(self._slots.reserving())
            except Overloaded as error:
                self.metrics.count_refusal(error.error_type)
                raise
            yield

    def require_free_slot(self) -> None:
        """Before work that may be slow, and so must not hold a slot. Raises Overloaded."""
        with self.reserving_slot():
            pass

    async def prepare(self, request: Request, *, background: bool = False) -> Prepared:
        """Validates, tokenises and checks the grammar. Raises a RequestError.

        The API must turn a temperature of 0 into greedy.
        """
        self.metrics.count_request()
        try:
            if request.adapter_id and not request.adapter:
                request = replace(request, adapter=self.adapters.find(request.adapter_id))
            request = self.cache_resets.apply(request)
            rules = await self._rules.compile(request)
            prepared = await self._validator.prepare(request, rules, background=background)
        except RequestError as error:
            self.metrics.count_failure(error.error_type)
            raise
        self.metrics.observe_prepared(len(prepared.token_ids), prepared.max_new_tokens)
        return prepared

    async def token_ids(self, request: Request) -> list[int]:
        """The prompt as `prepare` would tokenise it. It counts as no request."""
        return await self._validator.token_ids(request)

    def prepare_choice(self, prepared: Prepared, index: int) -> Prepared:
        """Choice `index` of a request whose choice 0 is `prepared`."""
        if not index:
            return prepared
        self.metrics.count_request()
        self.metrics.observe_prepared(len(prepared.token_ids), prepared.max_new_tokens)
        return prepared.choice(index)

    def admit(self, *prepared: Prepared) -> list[Generation]:
        """Starts all or none, now. Raises Overloaded or Unavailable.

        Raises InvalidRequest if there are more than could ever be admitted together. While the
        shards restart, requests are admitted and wait.
        """
        try:
            self._require_startable(prepared)
            self._slots.require_possible(len(prepared))
            self._slots.take(len(prepared))
        except RequestError as error:
            self.metrics.count_failure(error.error_type, len(prepared))
            raise
        return [self._start(each, background=False) for each in prepared]

    async def admit_background(self, *prepared: Prepared) -> list[Generation]:
        """As `admit`, but waits for room, by priority, and leaves some for `admit`.

        Never raises Overloaded. Cancelling the wait leaves the queue. A slot is freed when its
        generation ends, whether or not its events have been read.
        """
        [rank] = {slot_rank(each.request) for each in prepared}
        try:
            self._require_startable(prepared)
            self._slots.require_possible(len(prepared))
            await self._slots.take_background(len(prepared), rank)
            try:
                self._require_startable(prepared)
            except RequestError:
                self._slots.release(len(prepared), background=True, rank=rank)
                raise
        except RequestError as error:
            self.metrics.count_failure(error.error_type, len(prepared))
            raise
        except asyncio.CancelledError:
            self.metrics.count_failure("dropped", len(prepared))
            raise
        return [self._start(each, background=True) for each in prepared]

    @property
    def healthy(self) -> bool:
        """False while the shards are down or restarting, and once stopped."""
        return self._recovery.outage is None and self._refusal is None

    def counts(self) -> dict[str, int]:
        """Tokens since it started, under the names that /status has."""
        totals = self._scheduler.totals
        under_way = sum(job.generation.progress.generated_tokens for job in self._open_jobs)
        return {
            "prompt_tokens": totals.prompt_tokens,
            "cached_tokens": totals.cached_tokens,
            "generated_tokens": self._generated_tokens + under_way,
            "draft_tokens": totals.drafted_tokens,
            "accepted_draft_tokens": totals.accepted_tokens,
        }

    def occupancy(self) -> dict[str, int]:
        """How full it is now, under the names that /status has."""
        scheduler, blocks = self._scheduler, self._scheduler.cache.usage()
        return {
            "running": len(scheduler.running),
            "waiting": scheduler.num_waiting + self._slots.num_waiting,
            "cache_tokens": blocks.total * self._block_size,
            "cache_used_tokens": blocks.held * self._block_size,
            "cache_kept_tokens": blocks.cached * self._block_size,
            "resident_bytes": self._recovery.resident_bytes,
        }

    async def wait_failed(self) -> RouterError:
        """Returns the error to exit with, once the shards have failed for good.

        By then every open generation holds its Unavailable.
        """
        return await asyncio.shield(self._running)

    def stop_recovering(self) -> None:
        """Call on a signal to stop: nobody will restart the shards, so no request should wait."""
        self._recovery.enabled = False
        if outage := self._recovery.outage:
            self.stop(f"{_STOPPING} while its shards are down: {outage}")

    def stop(self, reason: str) -> None:
        """Ends every open generation with Unavailable(reason), and admits no more."""
        self._refusal = self._refusal or reason
        self._step_loop.fail(Unavailable(reason))
        self.adapters.suspend()

    async def close(self) -> None:
        """Ends whatever is open and disconnects from the shards. Always call it last."""
        self.stop(_STOPPING)
        await self._recovery.caches.flush()
        self._running.cancel()
        await asyncio.wait([self._running])
        await self._recovery.close()
        self._step_loop.close()
        self._indexing.shutdown(wait=False, cancel_futures=True)
        self.adapters.close()
        self._shared.busy_checks.discard(self._is_busy)
        self._owned.close()
        if isinstance(self._grammars, Grammars):
            self._grammars.close()

    def _is_busy(self) -> bool:
        return self._step_loop.is_busy

    def _create_metrics(self, scheduler: Scheduler, block_size: int) -> Metrics:
        adapters = self.adapters
        gauges = GatewayGauges(self._model_name, block_size, scheduler, self._slots, adapters)
        metrics = Metrics(self.info, scheduler, self._slots, gauges)
        for name in (self._model_name, *adapters.loaded):
            metrics.by_model.add(name)
        adapters.on_loaded, adapters.on_gone = metrics.by_model.add, metrics.by_model.remove
        return metrics

    async def _run(self) -> RouterError:
        try:
            error = await self._recovery.run()
        except Exception as bug:  # no request may be left waiting for a loop that has gone
            logger.exception("The step loop failed")
            error = RouterError(f"the router failed: {bug!r}")
        reason = str(error)
        self.stop(of_model(self._model_name, reason) if self._shared.on_demand else reason)
        return error

    def _start(self, prepared: Prepared, background: bool) -> Generation:
        job = Job(prepared, self._text, background, self._step_loop.cancel)
        self._open_jobs.add(job)
        if self.info.speculate and prepared.max_new_tokens > 1:
            job.sequence.drafter = self._drafters.drafter(prepared.token_ids, job.sequence.root)
        if adapter := prepared.request.adapter:
            self.adapters.hold(adapter)
        self.metrics.by_model.count_start(self._model_of(prepared))
        if prepared.grammar and isinstance(self._grammars, Grammars):
            constraint = self._grammars.compile(prepared.grammar, prepared.request.priority)
            self._step_loop.add(job, constraint)
        else:
            self._step_loop.add(job)
        return job.generation

    def _on_end(self, job: Job) -> None:
        prepared, progress = job.prepared, job.generation.progress
        self._open_jobs.discard(job)
        self._generated_tokens += progress.generated_tokens
        self._slots.release(1, background=job.sequence.background, rank=slot_rank(prepared.request))
        model, metrics = self._model_of(prepared), self.metrics.by_model
        metrics.count_end(model, job.finish)
        if progress.first_token_at is not None:
            waited = progress.first_token_at - progress.admitted_at
            metrics.count_run(
                model,
                prepared.validation_seconds + waited,
                prompt=len(prepared.token_ids),
                cached=job.sequence.cached_tokens or 0,
                new=progress.generated_tokens,
            )
        if adapter := prepared.request.adapter:
            self.adapters.release(adapter)
        is_idle = not self._open_jobs and job.finish is not None
        if is_idle and prepared.grammar and isinstance(self._grammars, Grammars):
            self._grammars.prepare_spare(prepared.grammar)

    def _model_of(self, prepared: Prepared) -> str:
        adapter = prepared.request.adapter
        return adapter.name if adapter else self._model_name

    def _require_startable(self, prepared: Iterable[Prepared]) -> None:
        if self._refusal:
            raise Unavailable(self._refusal)
        for each in prepared:
            if adapter := each.request.adapter:
                self.adapters.require_present(adapter)
