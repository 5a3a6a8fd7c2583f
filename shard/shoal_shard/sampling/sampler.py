"""Samples a batch of draws, each with its own parameters.

A draw's options cost that draw alone: each processor, and the search for the likeliest tokens, gets
only the rows of logits that asked for it. Which rows those are is known on the host, so nothing is
read back from the device.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from shoal_shard.backends import noise
from shoal_shard.backends.base import Backend
from shoal_shard.backends.specs import PlainSampling
from shoal_shard.config import ShardConfig
from shoal_shard.hardware.staging import Staging
from shoal_shard.sampling.draws import Draw
from shoal_shard.sampling.logprobs import logprobs_of
from shoal_shard.sampling.processors import PROCESSORS
from shoal_shard.sampling.processors.base import History, Processor, Setup
from shoal_shard.sampling.processors.constraints import SuppressedTokens
from shoal_shard.sampling.processors.warpers import Temperature, TopK, TopP


class _Selection:
    """Some of a step's draws, by index. Unless that is all of them, their rows are copied out."""

    def __init__(self, indices: Sequence[int], total: int, staging: Staging) -> None:
        self._indices = staging.put(indices) if len(indices) < total else None

    @property
    def is_all(self) -> bool:
        return self._indices is None

    def take(self, rows: Tensor) -> Tensor:
        return rows if self._indices is None else rows.index_select(0, self._indices)

    def put(self, rows: Tensor, taken: Tensor) -> Tensor:
        """Returns `rows` with these ones replaced. It overwrites `rows`, unless that is all."""
        if self._indices is None:
            return taken
        return rows.index_copy_(0, self._indices.long(), taken)


class _Pass(NamedTuple):
    """Consecutive processors that the same draws use, each with its argument."""

    selection: _Selection
    history: History
    processors: list[tuple[Processor, Tensor]]


class Sampler:
    def __init__(
        self,
        backend: Backend,
        config: ShardConfig,
        eos_ids: Iterable[int],
        suppressed_ids: Iterable[int] = (),
    ) -> None:
        self._backend = backend
        watermark = config.watermark_gamma, config.watermark_delta
        setup = Setup(backend, tuple(eos_ids), *watermark, tuple(suppressed_ids))
        self._alters_all = bool(setup.suppressed_ids)
        self._processors = [processor(setup) for processor in PROCESSORS]
        self._suppressor = next(x for x in self._processors if isinstance(x, SuppressedTokens))
        self.suppressed_ids = self._suppressor.ids

    def stage(
        self, draws: Sequence[Draw], tokens: Tensor, staging: Staging
    ) -> Callable[[Tensor], list[Tensor]]:
        """Stages the draws' arguments, and returns a function to call on the logits.

        Call that function after the upload. It overwrites the logits, writes each sampled token
        into its row of `tokens`, and returns the tokens followed by what `logprobs_of` would.
        """

        def select(indices: Sequence[int]) -> _Selection | None:
            return _Selection(indices, len(draws), staging) if indices else None

        altered = [index for index, draw in enumerate(draws) if self._alters(draw)]
        passes = self._stage_passes(draws, altered, tokens, staging)
        wanting_raw = select([i for i in altered if not draws[i].sequence.processed_logprobs])
        wanting_top = select([i for i, draw in enumerate(draws) if draw.sequence.top_n])
        top_n = max((draw.sequence.top_n for draw in draws), default=0)
        keys = [key for x in draws for key in noise.stream(x.sequence.seed, x.position)]
        streams = staging.put(keys).view(-1, 3)
        cells = staging.put([x.row for x in draws]), staging.put([x.position for x in draws])

        def sample(logits: Tensor) -> list[Tensor]:
            raw = logits
            if passes and wanting_raw:
                raw = logits.clone() if wanting_raw.is_all else wanting_raw.take(logits)
            for selection, history, processors in passes:
                rows = selection.take(logits)
                for processor, argument in processors:
                    processor.apply(rows, argument, history)
                selection.put(logits, rows)
            chosen = self._backend.choose(logits, streams)
            valid = chosen.clamp(min=0)
            tokens[cells] = valid.int()
            if passes and wanting_raw:
                logits = wanting_raw.put(logits, raw)
            if wanting_top is None:
                return [chosen, *logprobs_of(self._backend, logits, valid)]
            top_ids = self._backend.likeliest(wanting_top.take(logits), top_n)
            if not wanting_top.is_all:
                top_ids = wanting_top.put(valid.new_zeros(len(draws), top_ids.shape[1]), top_ids)
            return [chosen, *logprobs_of(self._backend, logits, valid, top_ids)]

        return sample

    def plain_options(self, draw: Draw, *, can_suppress: bool = False) -> PlainSampling | None:
        """None if choosing the token needs more than temperature, top-k and top-p.

        `can_suppress` says that the caller rules out `suppressed_ids` itself.
        """
        values = []
        for processor in self._processors:
            if isinstance(processor, Temperature | TopK | TopP):
                values.append(processor.value_for(draw))
            elif can_suppress and processor is self._suppressor:
                continue
            elif self._alters(draw) and processor.is_used_by(draw):
                return None
        temperature, top_k, top_p = values
        return PlainSampling(temperature, top_k, top_p, draw.sequence.processed_logprobs)

    def _alters(self, draw: Draw) -> bool:
        return self._alters_all or draw.has_processors

    def _stage_passes(
        self, draws: Sequence[Draw], altered: Sequence[int], tokens: Tensor, staging: Staging
    ) -> list[_Pass]:
        passes: list[_Pass] = []
        previous: list[int] = []
        for processor in self._processors if altered else ():
            indices = [index for index in altered if processor.is_used_by(draws[index])]
            users = [draws[index] for index in indices]
            if not users or (argument := processor.stage(users, staging)) is None:
                continue
            if indices != previous:
                selection = _Selection(indices, len(draws), staging)
                passes.append(_Pass(selection, History(users, tokens, staging), []))
                previous = indices
            passes[-1].processors.append((processor, argument))
        return passes
