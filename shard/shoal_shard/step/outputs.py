"""What a step makes of its hidden states: prompt scores, pooled vectors and sampled tokens."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoal_proto.shard_types import PromptScores, StepResult
from shoal_shard.hardware.staging import Staging
from shoal_shard.messages import Masks
from shoal_shard.models.base import Model
from shoal_shard.sampling.draws import Draw
from shoal_shard.sampling.logprobs import logprobs_of, ranks_of, top_tokens_of
from shoal_shard.sampling.sampler import Sampler
from shoal_shard.step.replayed_draws import ReplayedDraws
from shoal_shard.step.stopwatch import Stopwatch
from shoal_shard.step.work import Pooling, Scoring, StepWork, with_masks

# Prompt logprobs are computed for this many positions at a time, to bound the logits' memory.
SCORING_ROWS = 64


class Output(NamedTuple):
    compute: Callable[[Tensor], list[Tensor]]  # from the hidden states, on the device
    report: Callable[[StepResult, Sequence[np.ndarray]], None]  # those tensors, on the host


class Outputs:
    def __init__(
        self,
        model: Model,
        sampler: Sampler,
        tokens: Tensor,
        staging: Staging,
        late: Staging,
        max_draws: int,
    ) -> None:
        """`late` is for sampling with masks.

        In `staging`, its upload would queue behind the forward pass, and the next step could not
        be staged until that had ended.
        """
        self._model = model
        self._sampler = sampler
        self._tokens = tokens
        self._staging, self._late_staging = staging, late
        self.replayed = ReplayedDraws(model, sampler, tokens, staging, max_draws)
        self._pooled: dict[int, Tensor] = {}  # by row: what the pooler keeps between chunks

    def stage(
        self, work: StepWork, watch: Stopwatch, wait_for_masks: Callable[[], Masks] | None
    ) -> list[Output]:
        outputs = [
            Output(partial(self._score, scoring, watch), partial(_report_scores, scoring))
            for scoring in work.scorings
        ]
        for pooling in work.poolings:
            outputs.append(Output(partial(self._pool, pooling), partial(_report_vector, pooling)))
        if work.draws:
            outputs.append(self._stage_draws(work.draws, watch, wait_for_masks))
        return outputs

    def release(self, rows: Sequence[int]) -> None:
        for row in rows:
            self._pooled.pop(row, None)

    def _stage_draws(
        self, draws: list[Draw], watch: Stopwatch, wait_for_masks: Callable[[], Masks] | None
    ) -> Output:
        replay = self.replayed.stage(draws, watch) if wait_for_masks is None else None
        draw_from = replay or self._stage_sampler(draws, watch, wait_for_masks)
        if len({draw.entry for draw in draws}) == len(draws):
            return Output(draw_from, partial(_report_draws, draws, None))
        put = self._staging.put
        cells = put([draw.row for draw in draws]), put([draw.position for draw in draws])

        def verify(hidden: Tensor) -> list[Tensor]:
            return [self._tokens[cells].long(), *draw_from(hidden)]  # sampling overwrites drafts

        return Output(verify, lambda result, x: _report_draws(draws, x[0].tolist(), result, x[1:]))

    def _stage_sampler(
        self, draws: list[Draw], watch: Stopwatch, wait_for_masks: Callable[[], Masks] | None
    ) -> Callable[[Tensor], list[Tensor]]:
        sources = self._staging.put([draw.source for draw in draws])
        if wait_for_masks is None:
            sample = self._sampler.stage(draws, self._tokens, self._staging)

        def draw_from(hidden: Tensor) -> list[Tensor]:
            logits = self._model.logits(hidden.index_select(0, sources))
            if wait_for_masks is None:
                watch.enter("sampling")
                return sample(logits)
            watch.enter("idle")
            masked = with_masks(draws, wait_for_masks())
            watch.enter("sampling")
            self._late_staging.begin()
            sample_masked = self._sampler.stage(masked, self._tokens, self._late_staging)
            self._late_staging.upload()
            return sample_masked(logits)

        return draw_from

    def _score(self, scoring: Scoring, watch: Stopwatch, hidden: Tensor) -> list[Tensor]:
        watch.enter("scoring")
        positions, model = scoring.positions, self._model
        targets = self._tokens[scoring.row, positions.start : positions.stop].long()
        states = hidden[scoring.source : scoring.source + len(positions)]
        pieces = []
        for piece, ids in zip(states.split(SCORING_ROWS), targets.split(SCORING_ROWS), strict=True):
            logits = model.logits(piece)
            top_ids = model.backend.likeliest(logits, scoring.top_n) if scoring.top_n else None
            pieces.append(logprobs_of(model.backend, logits, ids, top_ids))
            if scoring.with_ranks:
                pieces[-1].append(ranks_of(logits, ids))
            del logits  # before the next piece's are made
        columns = [torch.cat(column) for column in zip(*pieces, strict=True)]
        watch.enter("forward")
        return columns

    def _pool(self, pooling: Pooling, hidden: Tensor) -> list[Tensor]:
        """The sequence's vector, if it ends in this step."""
        pooler, (_, row, positions, source, whole) = self._model.pooler, pooling
        assert pooler is not None
        states = hidden[source : source + len(positions)]
        self._pooled[row] = pooler.add(self._pooled.get(row), states, positions)
        return [pooler.finish(self._pooled.pop(row), whole)] if whole else []


def _report_draws(
    draws: Sequence[Draw],
    drafted: list[int] | None,
    result: StepResult,
    arrays: Sequence[np.ndarray],
) -> None:
    """Also verifies drafts. `drafted` has the token that the table had at each draw's position.

    An entry's tokens are accepted up to and including the first that differs from its draft, as
    the later ones were computed from a wrong token.
    """
    tokens, logprobs = arrays[0].tolist(), arrays[1].tolist()
    closed = None  # the entry whose remaining draws are to be skipped
    for index, (draw, token, logprob) in enumerate(zip(draws, tokens, logprobs, strict=True)):
        if draw.entry == closed:
            continue
        if token < 0 or math.isnan(logprob):
            # If the entry already has accepted tokens, return those without an error. The next step
            # reaches this position again, and reports the error then.
            if not result.token_counts[draw.entry]:
                result.errors[draw.entry] = (
                    f"no token can be chosen at position {draw.position}: the logits are not "
                    "finite, or the parameters rule out every token"
                )
            closed = draw.entry
            continue
        if count := draw.sequence.top_n:
            top = top_tokens_of(arrays[2][index, :count], arrays[3][index, :count])
            result.top_tokens[len(result.token_ids)] = top
        result.token_counts[draw.entry] += 1
        result.token_ids.append(token)
        result.logprobs.append(logprob)
        if drafted and token != drafted[index]:
            closed = draw.entry


def _report_scores(scoring: Scoring, result: StepResult, arrays: Sequence[np.ndarray]) -> None:
    top_tokens = list(map(top_tokens_of, arrays[1], arrays[2])) if scoring.top_n else []
    ranks = arrays[-1].tolist() if scoring.with_ranks else []
    scores = PromptScores(scoring.positions.start, arrays[0].tolist(), top_tokens, ranks)
    result.prompt_scores[scoring.entry] = scores


def _report_vector(pooling: Pooling, result: StepResult, arrays: Sequence[np.ndarray]) -> None:
    for vector in arrays:
        if np.isfinite(vector).all():
            result.pooled[pooling.entry] = vector.astype("<f4").tobytes()
        else:
            result.errors[pooling.entry] = "the model's output for this input is not finite"
