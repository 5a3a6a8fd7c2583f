"""The step loop: plan a step, send it to the shards, hand out what comes back.

With one step in flight, the router works while the shards wait. With two, they overlap:

    router   plan 1, plan 2      read 1, plan 3      read 2, plan 4
    shards        [---- step 1 ----][---- step 2 ----][---- step 3 ----]

Step 2 then computes a token for a sequence that step 1 turns out to finish, and it is discarded.
Either way the next step leaves before any reader is woken or any metric is counted.

Invariant: a job ends exactly once, in `_end`.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NoReturn

from shoal_proto import shard_pb2
from shoal_router.engine.job import Job
from shoal_router.errors import GenerationFailed, RequestError
from shoal_router.metrics import Metrics
from shoal_router.scheduling.plan import Plan
from shoal_router.scheduling.scheduler import Scheduler
from shoal_router.scheduling.sequence import Sequence
from shoal_router.shards.connection import Rpc
from shoal_router.shards.group import ShardGroup

logger = logging.getLogger(__name__)

# Busy is never dead: with no flag, a step may take this much longer than warm-up predicts.
_DEADLINE_SECONDS = 30.0
_DEADLINE_FACTOR = 30


@dataclass(slots=True)
class _StepInFlight:
    """A step, and the FilterBatch before it. Either may have no calls."""

    plan: Plan
    filter_calls: list[Rpc]
    step_calls: list[Rpc]
    sent_at: float
    filtered_at: float = 0.0
    answered_at: float = 0.0


class StepLoop:
    def __init__(
        self,
        scheduler: Scheduler,
        metrics: Metrics,
        *,
        steps_in_flight: int,
        step_timeout: float | None,
        on_end: Callable[[Job], None],
    ) -> None:
        self._scheduler = scheduler
        self._metrics = metrics
        self._steps_in_flight = steps_in_flight
        self._step_timeout = step_timeout
        self._on_end = on_end
        self._jobs: dict[Sequence, Job] = {}
        self._changed = asyncio.Event()

    def add(self, job: Job) -> None:
        self._jobs[job.sequence] = job
        self._scheduler.add(job.sequence)
        self._changed.set()

    def cancel(self, job: Job) -> None:
        self._metrics.count_failure("dropped")
        self._end(job, None)

    def fail(self, error: RequestError, sequences: Collection[Sequence] | None = None) -> None:
        """Ends these sequences, or all, with an error."""
        for sequence in list(self._jobs if sequences is None else sequences):
            job = self._jobs[sequence]
            self._metrics.count_failure("generation")
            self._end(job, type(error)(*error.args))  # a raised exception gathers its traceback
            job.generation.wake()

    async def run(self, group: ShardGroup) -> NoReturn:
        loop = asyncio.get_running_loop()
        flights: deque[_StepInFlight] = deque()
        try:
            while True:
                self._launch(group, flights)
                if not flights:
                    self._changed.clear()
                    await self._changed.wait()
                    continue
                flight = flights[0]
                response = await self._land(group, flight)
                flights.popleft()
                seconds = response.forward_seconds + response.sampling_seconds
                self._scheduler.observe(flight.plan, seconds)
                jobs = self._distribute(flight.plan, response)
                self._launch(group, flights)
                loop.call_soon(self._report, flight, response, jobs)
        finally:
            for flight in flights:
                if flight.step_calls:
                    self._metrics.count_failed_step(flight.plan)

    def _launch(self, group: ShardGroup, flights: deque[_StepInFlight]) -> None:
        scheduler = self._scheduler
        while not flights or (len(flights) < self._steps_in_flight and scheduler.can_plan_ahead()):
            plan = scheduler.plan()
            flight = _StepInFlight(plan, [], [], time.monotonic())
            if rows := scheduler.take_removed_rows():
                removal = shard_pb2.FilterBatchRequest(removed_rows=rows)
                flight.filter_calls = group.send_in_order("FilterBatch", removal)
            if plan.sequences:
                flight.step_calls = group.send_in_order(*self._encode(plan))
            elif not rows:
                return
            flights.append(flight)

    def _encode(self, plan: Plan) -> tuple[str, shard_pb2.PrefillRequest | shard_pb2.DecodeRequest]:
        masks = [
            mask
            for entry, sequence in enumerate(plan.sequences)
            if sequence.constrained and plan.samples[entry]
            for mask in self._masks(plan, entry)
        ]
        step = shard_pb2.Step(
            rows=[sequence.row for sequence in plan.sequences],
            starts=plan.starts,
            counts=plan.counts,
            samples=plan.samples,
            block_rows=plan.block_rows,
            block_ids=plan.block_ids,
            masks=masks,
        )
        for entry, draft in plan.drafts.items():
            if draft:
                step.drafts.add(entry=entry, token_ids=draft)
        if not plan.num_chunks:
            return "Decode", shard_pb2.DecodeRequest(step=step)
        sequences = [self._jobs[sequence].describe() for sequence in plan.admitted]
        return "Prefill", shard_pb2.PrefillRequest(step=step, sequences=sequences)

    def _masks(self, plan: Plan, entry: int) -> list[shard_pb2.TokenMask]:
        """Also cuts the entry's draft to what its grammar allows."""
        constraint = self._jobs[plan.sequences[entry]].constraint
        assert constraint is not None
        draft = plan.drafts.get(entry, [])
        masks = constraint.masks(draft)
        del draft[len(masks) - 1 :]
        return [
            shard_pb2.TokenMask(entry=entry, offset=offset, allowed=mask)
            for offset, mask in enumerate(masks)
        ]

    async def _land(self, group: ShardGroup, flight: _StepInFlight) -> shard_pb2.StepResponse:
        seconds = self._step_timeout or (
            _DEADLINE_SECONDS + _DEADLINE_FACTOR * self._scheduler.cost.seconds(*flight.plan.work())
        )
        if flight.filter_calls:
            await group.answer(flight.filter_calls, seconds)
            flight.filtered_at = time.monotonic()
        if not flight.step_calls:
            return shard_pb2.StepResponse()
        response: shard_pb2.StepResponse = await group.answer(flight.step_calls, seconds)
        flight.answered_at = time.monotonic()
        return response

    def _distribute(self, plan: Plan, response: shard_pb2.StepResponse) -> list[Job]:
        """Gives each job its part of the answer, and returns those that have news."""
        for entry, message in response.errors.items():
            if plan.is_current(sequence := plan.sequences[entry]):
                self._fail_alone(self._jobs[sequence], GenerationFailed(message))
        for entry, scores in response.prompt_scores.items():
            if plan.is_current(sequence := plan.sequences[entry]):
                self._jobs[sequence].add_scores(scores)

        token_ids, logprobs = response.token_ids[:], response.logprobs[:]
        top_tokens = dict(response.top_tokens)
        jobs, end = [], 0
        for entry, count in enumerate(response.token_counts):
            start, end = end, end + count
            if not count or not plan.is_current(sequence := plan.sequences[entry]):
                continue
            job = self._jobs[sequence]
            jobs.append(job)
            self._scheduler.record(sequence, token_ids[start:end], len(plan.drafts.get(entry, ())))
            try:
                for index in range(start, end):
                    job.add_token(token_ids[index], logprobs[index], top_tokens.get(index))
                    if job.finish:
                        self._end(job, None)
                        break
            except GenerationFailed as error:
                self._fail_alone(job, error)
        return jobs

    def _fail_alone(self, job: Job, error: GenerationFailed) -> None:
        logger.warning(
            "Generation failed: %s", error, extra={"request_id": job.prepared.request.id}
        )
        self.fail(error, [job.sequence])

    def _end(self, job: Job, error: RequestError | None) -> None:
        del self._jobs[job.sequence]
        self._scheduler.remove(job.sequence)
        job.generation.end(error)
        self._changed.set()
        self._on_end(job)

    def _report(
        self, flight: _StepInFlight, response: shard_pb2.StepResponse, jobs: list[Job]
    ) -> None:
        metrics = self._metrics
        for job in jobs:
            job.generation.wake()
        for job in jobs:
            job.report(metrics)
        if flight.filter_calls:
            metrics.observe_filter(flight.filtered_at - flight.sent_at)
        if flight.step_calls:
            metrics.observe_step(flight.plan, response, flight.answered_at - flight.sent_at)
