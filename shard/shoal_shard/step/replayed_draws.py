"""The output head and sampling as one replay, on a back end that can record them.

It serves a step whose draws need no more than temperature, top-k and top-p, and gives the tokens
and logprobs that `Sampler.stage` would. Each draw's options are data, in buffers whose addresses
never change, so one recording serves any mix of requests.

A replay may have more rows than the step has draws. Those rows keep the options of an earlier step,
and write their tokens to a cell of the table that is never read.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from shoal_shard.backends import noise
from shoal_shard.backends.base import CompiledSampling
from shoal_shard.hardware.staging import Staging
from shoal_shard.messages import SequenceOptions
from shoal_shard.models.base import Model
from shoal_shard.sampling.draws import Draw
from shoal_shard.sampling.logprobs import logprobs_of
from shoal_shard.sampling.sampler import Sampler
from shoal_shard.step.stopwatch import Stopwatch

WORDS_PER_DRAW = 10  # in the staging buffer
_NEUTRAL = (1.0, 0.0, 1.0)  # temperature, top-k and top-p


class ReplayedDraws:
    def __init__(
        self, model: Model, sampler: Sampler, tokens: Tensor, staging: Staging, max_draws: int
    ) -> None:
        self._model = model
        self._sampler = sampler
        self._tokens = tokens
        self._max_draws = max_draws
        self._compiled: CompiledSampling | None = None
        # By row: its sequence, and whether that is plain, needs warping, and has which options.
        self._sequences: list[SequenceOptions | None] = [None] * len(tokens)
        self._is_plain, self._is_warped = np.zeros((2, len(tokens)), bool)
        self._row_options = np.zeros((4, len(tokens)), np.float32)

        def reserve(words: int, dtype: torch.dtype) -> tuple[np.ndarray, Tensor]:
            host, device = staging.reserve(words * max_draws)
            return torch.from_numpy(host).view(dtype).numpy(), device.view(dtype)

        # Each buffer is a pair of (host array, device tensor), by draw.
        self._sources, self._streams = reserve(1, torch.int32), reserve(3, torch.int32)
        self._cells = reserve(2, torch.int64)
        self._options = [reserve(1, torch.float32) for _ in self._row_options]
        self._unread_cell = tokens.shape[1] - 1  # no step computes the token after the last

    def compile(self) -> None:
        """The replays read no cache, so they are recorded only once."""
        if self._compiled is None:
            # The back end checks its replays on what the buffers hold.
            self._cells[1].fill_(self._unread_cell)
            self._streams[1].copy_(torch.arange(3 * self._max_draws))
            for (_, values), made_up in zip(self._options, (0.8, 20, 0.9, 1), strict=True):
                values.fill_(made_up)
            variants = [partial(self._sample, warped=warped) for warped in (False, True)]
            self._compiled = self._model.backend.compile_sampling(variants, self._max_draws)

    def stage(
        self, draws: Sequence[Draw], watch: Stopwatch
    ) -> Callable[[Tensor], list[Tensor]] | None:
        """A function from the step's hidden states to the tokens and their logprobs.

        None if there is no replay, or if a draw needs more than it does.
        """
        if (compiled := self._compiled) is None or (count := len(draws)) > self._max_draws:
            return None
        for draw in draws:
            if draw.sequence is not self._sequences[draw.row]:
                self._note_options(draw)
        rows = np.array([draw.row for draw in draws])
        if not self._is_plain[rows].all():
            return None
        self._sources[0][:count] = [draw.source for draw in draws]
        self._cells[0][:count] = rows * self._tokens.shape[1] + [draw.position for draw in draws]
        self._cells[0][count:] = self._unread_cell
        streams = [noise.stream(draw.sequence.seed, draw.position) for draw in draws]
        self._streams[0][: 3 * count] = np.fromiter(chain(*streams), np.int32, 3 * count)
        for (buffer, _), values in zip(self._options, self._row_options[:, rows], strict=True):
            buffer[:count] = values
        variant, sources = int(self._is_warped[rows].any()), self._sources[1][:count]

        def compute(hidden: Tensor) -> list[Tensor]:
            watch.enter("sampling")
            tokens, logprobs = compiled(variant, hidden, sources).clone().unbind(1)
            return [tokens, logprobs.view(torch.float32)]

        return compute

    def _note_options(self, draw: Draw) -> None:
        self._sequences[draw.row] = draw.sequence
        options = self._sampler.plain_options(draw, can_suppress=True)
        self._is_plain[draw.row] = options is not None and not draw.sequence.top_n
        if options is not None:
            self._row_options[:, draw.row] = options
            suppresses = len(self._sampler.suppressed_ids) > 0
            self._is_warped[draw.row] = suppresses or options[:3] != _NEUTRAL

    def _sample(self, hidden: Tensor, *, warped: bool) -> Tensor:
        """[rows, 2] int32: each token, and the bits of its logprob."""
        backend, rows = self._model.backend, len(hidden)
        temperatures, top_ks, top_ps, wants_processed = (x[:rows] for _, x in self._options)
        raw = logits = self._model.logits(hidden)
        if warped:
            logits = raw / temperatures[:, None]
            logits.index_fill_(1, self._sampler.suppressed_ids, -torch.inf)
            backend.keep_best(logits, logits, top_ks, by_mass=False)
            backend.keep_best(logits, logits, top_ps, by_mass=True)
        chosen = backend.choose(logits, self._streams[1][: 3 * rows].view(rows, 3))
        valid = chosen.clamp(min=0)
        self._tokens.view(-1).index_copy_(0, self._cells[1][:rows], valid.int())
        (logprobs,) = logprobs_of(backend, raw, valid)
        if warped:
            logprobs = logprobs.where(wants_processed == 0, *logprobs_of(backend, logits, valid))
        return torch.stack([chosen.int(), logprobs.view(torch.int32)], 1)
