"""Plans each step: running streams first, then prompt chunks, then drafts.

Invariants:
- Every decoding sequence is in every plan, unless that plan preempts it or its last token is
  already being sampled.
- A plan keeps within its limits on rows, prompt tokens and tokens.
- The oldest prompt gets a share of every step, or else nothing is admitted ahead of it but, if it
  is background work, one interactive prompt. Only the newest sequence is ever preempted. So
  whatever fits in the cache alone finishes.
- A sequence reads only blocks that this plan or an earlier one fills with its own tokens.
- The work of planning depends on what runs, and not on how many sequences wait.

A plan may be made while the one before is still unanswered. Answers are recorded in order.
"""

from bisect import insort
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from operator import attrgetter

from shoal_router.scheduling.budget import CostModel, Pace, PrefillBudget
from shoal_router.scheduling.caches.paged import KvCache
from shoal_router.scheduling.plan import Plan
from shoal_router.scheduling.sequence import NO_ROW, Sequence, WaitingQueue, urgency

_arrival = attrgetter("arrival")

# The oldest prompt gets at least one part in this many of each step's prefill budget.
_OLDEST_SHARE = 4


@dataclass(frozen=True, kw_only=True)
class StepLimits:
    max_rows: int
    max_step_tokens: int  # at least max_rows
    max_prefill_tokens: int
    max_draft_tokens: int
    stream_seconds: float  # how long a step that carries streams should take; may be infinite


@dataclass(slots=True)
class Totals:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Scheduler:
    def __init__(self, limits: StepLimits, cache: KvCache, cost: CostModel) -> None:
        self.limits = limits
        self.cache = cache
        self.cost = cost
        self._pace = Pace()
        self.totals = Totals()
        self.waiting = WaitingQueue()
        self.running: list[Sequence] = []  # oldest first
        self._prefilling: list[Sequence] = []  # those of `running` that are not decoding yet
        self._free_rows = list(range(limits.max_rows))  # a heap, to keep the rows in use low
        self._removed_rows: list[int] = []
        self._arrivals = count()
        self._plans = count()
        self._drafts_unanswered = False
        self._last_admitted_background = False

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        self._enqueue(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence, wherever it is."""
        if sequence.row == NO_ROW:
            self.waiting.remove(sequence)
        else:
            self._evict(sequence)

    def plan(self) -> Plan:
        """The next step, which has no entries if there is nothing to do."""
        plan = Plan(next(self._plans))
        self._plan_decoding(plan)
        if self._prefilling or self.waiting:
            self._plan_prompts(plan)
        if self.limits.max_draft_tokens:
            self._plan_drafts(plan)
        return plan

    def take_removed_rows(self) -> list[int]:
        """The rows that the shards must free before they run the latest plan."""
        rows, self._removed_rows = self._removed_rows, []
        return rows

    def can_plan_ahead(self) -> bool:
        """Whether the next step can do without the tokens that are being sampled."""
        may_draft = self.limits.max_draft_tokens and len(self.running) < self.cost.cheap_tokens
        if may_draft or self._drafts_unanswered:
            return False
        return not any(each.constrained and each.decoding for each in self.running)

    def record(self, sequence: Sequence, tokens: list[int], num_drafted: int) -> None:
        """Takes what a current entry sampled: the drafts it confirmed, and one token more."""
        sequence.tokens += tokens
        if num_drafted and sequence.drafter:
            accepted = len(tokens) - 1
            sequence.length += accepted
            sequence.computed += accepted
            sequence.accepted_tokens += accepted
            sequence.drafter.observe(accepted)
            self.totals.drafted_tokens += num_drafted
            self.totals.accepted_tokens += accepted

    def observe(self, plan: Plan, seconds: float) -> None:
        """Learns how long the shards computed a step, to size later chunks by."""
        if plan.num_chunks:
            self._pace.observe(self.cost.seconds(*plan.work()), seconds)

    def restart(self, cache: KvCache, cost: CostModel) -> None:
        """Starts over on shards that know nothing. Whatever was running will be recomputed."""
        evicted = list(self.running)
        for sequence in evicted:
            self._evict(sequence)
        self.cache, self.cost, self._pace = cache, cost, Pace()
        self._removed_rows = []
        for sequence in evicted:
            self._enqueue(sequence)

    def _plan_decoding(self, plan: Plan) -> None:
        block_size = self.cache.block_size
        # Preemption shortens `running` from its end, and so removes nothing already planned.
        for sequence in self.running:
            if not sequence.decoding or sequence.length >= sequence.max_length:
                continue
            start = sequence.computed
            if start == len(sequence.blocks) * block_size and not self._add_block(sequence, plan):
                break
            plan.sequences.append(sequence)
            plan.starts.append(start)
            sequence.computed = start + 1
            sequence.length = start + 2
        plan.num_decoding = len(plan.sequences)
        plan.counts = [1] * plan.num_decoding
        plan.samples = [True] * plan.num_decoding

    def _add_block(self, sequence: Sequence, plan: Plan) -> bool:
        """Preempts as needed. False if the sequence had to preempt itself."""
        while not self.cache.pool.num_free:
            newest = self.running[-1]
            self._evict(newest)
            self._enqueue(newest)
            self.totals.preemptions += 1
            if newest is sequence:
                return False
        self.cache.publish(sequence)
        self.cache.grow(sequence, sequence.length, plan)
        return True

    def _plan_prompts(self, plan: Plan) -> None:
        """A share for the oldest prompt, and the rest to one at a time, most urgent first."""
        budget = self._prefill_budget(plan)
        admitting = self._advance(self._first_in_line(), plan, budget, _OLDEST_SHARE)
        while True:
            choices = [
                (urgency(each, each.length - each.computed), each) for each in self._prefilling
            ]
            if admitting and self.waiting:
                choices.append(self.waiting.most_urgent())
            if not choices:
                return
            _, sequence = min(choices)
            if not self._advance(sequence, plan, budget):
                if sequence.row != NO_ROW:
                    return
                admitting = False

    def _first_in_line(self) -> Sequence:
        """The oldest prompt; but background and interactive ones take turns at free room."""
        waiting = [self.waiting.oldest()] if self.waiting else []
        oldest = min(self._prefilling + waiting, key=_arrival)
        if oldest.background and oldest.row == NO_ROW and self._last_admitted_background:
            _, urgent = self.waiting.most_urgent()
            return oldest if urgent.background else urgent
        return oldest

    def _prefill_budget(self, plan: Plan) -> PrefillBudget:
        limits = self.limits
        tokens = min(limits.max_prefill_tokens, limits.max_step_tokens - plan.num_decoding)
        # Where the streams alone use up the time, prompts still add half as much again.
        work = plan.work()
        seconds = max(limits.stream_seconds / self._pace.slowdown, 1.5 * self.cost.seconds(*work))
        seconds -= self.cost.arithmetic(*work)
        return PrefillBudget(self.cost, tokens, seconds, timed=plan.num_decoding > 0)

    def _advance(
        self, sequence: Sequence, plan: Plan, budget: PrefillBudget, parts: int = 1
    ) -> bool:
        """Spends up to one of the budget's `parts` on a prompt. False if nothing could be done."""
        end = len(sequence.tokens)
        if sequence.row == NO_ROW:
            if not self._free_rows:
                return False
            digests = self.cache.reusable_digests(sequence)
            hits = self.cache.pool.find(digests)
            if shared := self._find_leader(digests, len(hits)):
                sequence, end = shared
            elif budget.affordable(len(hits) * self.cache.block_size) and self._fits(end, hits):
                self._admit(sequence, hits, plan)
            else:
                return False
        start = sequence.computed
        tokens = min(end - start, -(-budget.affordable(start) // parts))
        if tokens:
            budget.spend(start, tokens)
            self._add_chunk(sequence, tokens, plan)
            # A stream begins here, and its first token should not wait for a large step.
            if sequence.decoding and sequence.length < sequence.max_length:
                budget.timed = True
        return tokens > 0

    def _find_leader(self, digests: list[bytes], index: int) -> tuple[Sequence, int] | None:
        """A running prompt that has yet to compute block `index`, and where it stops matching.

        Advancing it in place of the one that waits computes their shared prefix once.
        """
        for leader in self._prefilling:
            end, most = index, min(len(digests), len(leader.digests))
            while end < most and leader.digests[end] == digests[end]:
                end += 1
            if end > index >= leader.published:
                return leader, end * self.cache.block_size
        return None

    def _fits(self, tokens: int, hits: list[int]) -> bool:
        pool = self.cache.pool
        needed = self.cache.blocks_for(tokens) - len(hits) + pool.count_free(hits)
        # The watermark: a block for each running sequence to grow into, or it would soon preempt.
        return needed + len(self.running) <= pool.num_free

    def _admit(self, sequence: Sequence, hits: list[int], plan: Plan) -> None:
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_arrival)
        self._prefilling.append(sequence)
        sequence.row = heappop(self._free_rows)
        sequence.first_plan = plan.number
        sequence.length = len(sequence.tokens)
        self.cache.attach(sequence, hits, plan)
        plan.admitted.append(sequence)
        self._last_admitted_background = sequence.background
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self.totals.prompt_tokens += sequence.length
            self.totals.cached_tokens += sequence.computed

    def _add_chunk(self, sequence: Sequence, tokens: int, plan: Plan) -> None:
        try:
            entry = plan.sequences.index(sequence, plan.num_decoding)
        except ValueError:
            entry = len(plan.sequences)
            plan.sequences.append(sequence)
            plan.starts.append(sequence.computed)
            plan.counts.append(0)
            plan.samples.append(False)
        plan.counts[entry] += tokens
        sequence.computed += tokens
        self.cache.publish(sequence)
        if sequence.computed == sequence.length:
            plan.samples[entry] = sequence.decoding = True
            sequence.length += 1
            self._prefilling.remove(sequence)

    def _plan_drafts(self, plan: Plan) -> None:
        """Drafts use only time and blocks that nothing else wants."""
        room = min(self.cost.cheap_tokens, self.limits.max_step_tokens) - sum(plan.counts)
        for entry, sequence in enumerate(plan.sequences[: plan.num_decoding]):
            if room <= 0:
                break
            if sequence.drafter is None or sequence.computed > len(sequence.tokens):
                continue
            blocks = len(sequence.blocks) + self.cache.pool.num_free
            limit = min(
                room,
                self.limits.max_draft_tokens,
                sequence.max_length - sequence.length,
                blocks * self.cache.block_size - sequence.computed,
            )
            if limit > 0 and (draft := sequence.drafter.propose(sequence.tokens, limit)):
                self.cache.grow(sequence, sequence.computed + len(draft), plan)
                plan.drafts[entry] = draft
                room -= len(draft)
        self._drafts_unanswered = bool(plan.drafts)

    def _enqueue(self, sequence: Sequence) -> None:
        hits = self.cache.pool.find(self.cache.reusable_digests(sequence))
        self.waiting.add(sequence, len(sequence.tokens) - len(hits) * self.cache.block_size)

    def _evict(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        if not sequence.decoding:
            self._prefilling.remove(sequence)
        self.cache.detach(sequence)
        self._removed_rows.append(sequence.row)
        heappush(self._free_rows, sequence.row)
        sequence.row = NO_ROW
        sequence.decoding = False
