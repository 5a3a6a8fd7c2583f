"""Turns back-end operations into kernel calls.

A call runs at once, unless a forward pass is being recorded. Then it is added to a program that is
replayed for every later step, at any number of tokens, with no Python between layers. See
recording.py.
"""

import logging
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from shoal_shard.backends.base import Backend, Forward, MultiStepDecode, RunSyntheticStep
from shoal_shard.backends.cpu.kernels import columns as column_kernels
from shoal_shard.backends.cpu.kernels import low_rank, rowwise, sampling
from shoal_shard.backends.cpu.kernels.int8_pages import BLOCK
from shoal_shard.backends.cpu.ops import drafting
from shoal_shard.backends.cpu.ops.arithmetic_choice import choose_arithmetic
from shoal_shard.backends.cpu.ops.encoder_attention import EncoderOps
from shoal_shard.backends.cpu.ops.matrices import Matrices
from shoal_shard.backends.cpu.ops.multi_step import RecordedMultiStep
from shoal_shard.backends.cpu.ops.paged_attention import AttentionOps
from shoal_shard.backends.cpu.ops.recurrences import RecurrentOps
from shoal_shard.backends.cpu.runtime.dispatch import Dispatcher
from shoal_shard.backends.cpu.runtime.program import KernelCall
from shoal_shard.backends.cpu.runtime.recording import Replay
from shoal_shard.backends.drafting import ChainBuffers, CompiledDrafter, Drafter
from shoal_shard.backends.specs import (
    Activation,
    AdapterTable,
    Matrix,
    Norm,
)
from shoal_shard.batch import Batch, NotReplayable
from shoal_shard.config import ShardConfig
from shoal_shard.hardware.ranks import RankGroup

logger = logging.getLogger(__name__)


class CpuBackend(Matrices, AttentionOps, EncoderOps, RecurrentOps, Backend):
    """Keeps activations and sums in float32. arithmetic_choice.py says what products round.

    16-bit weights stay 16-bit in memory even with --dtype float32. The kernels widen them exactly
    as they read them, so the results are the same.
    """

    name = "cpu"
    block_size = BLOCK
    keeps_quantised = True
    tries_largest_step = False  # it can take many seconds, and recording allocates its buffers

    def __init__(self, config: ShardConfig, group: RankGroup, dtype: torch.dtype) -> None:
        Backend.__init__(self, config, group, torch.float32)
        self._dispatcher = Dispatcher(group, self.threads)
        self.arithmetic = choose_arithmetic(config, dtype, self._dispatcher)
        Matrices.__init__(self, config, dtype, self.arithmetic, self._dispatcher)
        AttentionOps.__init__(self, config, dtype, self.arithmetic, self._dispatcher)
        self._unchecked: Replay | None = None  # set from `compile` until `check_compiled`
        self._replays = self._dispatcher.can_record
        # torch's own threads would busy-wait on the cores that the kernels use.
        torch.set_num_threads(1)

    @property
    def in_collective(self) -> bool:
        return self._dispatcher.in_collective

    def compile(self, forward: Forward, largest: Batch) -> Forward:
        if not self._replays:
            return forward
        replay, problem = None, None
        try:
            with self._dispatcher.record(largest) as recording:
                replay = Replay(forward, recording, recording.trace(forward), self._dispatcher.run)
        except NotReplayable as error:
            problem = str(error)
        except Exception as error:  # from the model's own code, which may work when run eagerly
            problem = f"recording it failed with {type(error).__name__}: {error}"
        self._keep_replaying_unless(problem)
        self._unchecked = replay if self._replays else None
        return self._unchecked or forward

    def compile_multi_step(self, logits_of: Forward, one_token: Batch) -> MultiStepDecode | None:
        if not self._replays:
            return None
        decode = None
        try:
            with self._dispatcher.record(one_token) as recording:
                logits = recording.trace(logits_of)
            _logits_shape(logits)
            decode = RecordedMultiStep(recording, one_token, logits, self._dispatcher.run)
        except Exception as error:  # the logits use torch, as soft-capping does
            logger.debug("No multi-step decode, as the logits cannot be replayed: %s", error)
        return decode if all(self.group.share(decode is not None)) else None

    def compile_pass(self, forward: Forward, largest: Batch) -> Forward:
        if not self._replays:
            return forward
        with self._dispatcher.record(largest) as recording:
            return Replay(forward, recording, recording.trace(forward), self._dispatcher.run)

    def compile_drafter(self, drafter: Drafter, buffers: ChainBuffers) -> CompiledDrafter:
        if not self._replays:
            return super().compile_drafter(drafter, buffers)
        return drafting.compile_drafter(self._dispatcher, drafter, buffers)

    @property
    def can_self_draft(self) -> bool:
        return self._replays

    def prepare_self_draft(self, matrices: Iterable[Matrix]) -> None:
        drafting.compile_kernels(self.threads, matrices)

    def check_compiled(self, run_step: RunSyntheticStep) -> bool:
        replay, self._unchecked = self._unchecked, None
        if replay is None:
            return True

        def run_steps() -> None:
            run_step(1)
            run_step(7, max_rows=3)

        self._keep_replaying_unless(replay.find_mismatch(run_steps))
        return self._replays

    def _keep_replaying_unless(self, problem: str | None) -> None:
        """A collective: if any rank has a problem, all ranks stop replaying."""
        if problem := self.group.any_problem(problem):
            self._replays = False
            logger.error(
                "FALLING BACK to eager steps, which are slower, because the model's forward pass "
                "cannot be replayed: %s. If that is intended, set `static = False` on its class",
                problem,
            )

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        summed = self._dispatcher.new(*x.shape)
        arguments = rowwise.AddNorm(x=x, residual=y, summed=summed, width=x.shape[1])
        self._dispatcher.call(
            KernelCall(rowwise.add_norm, arguments, rowwise.TOKENS_PER_TASK), x.shape[0]
        )
        return summed

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        out = self._dispatcher.new(*x.shape)
        summed = x if residual is None else self._dispatcher.new(*x.shape)
        arguments = rowwise.AddNorm(
            x=x,
            residual=residual,
            summed=summed,
            width=x.shape[1],
            out=out,
            weight=norm.weight,
            bias=norm.bias,
            size=norm.weight.shape[-1],
            weight_by_run=norm.weight.ndim > 1,
            centered=norm.centered,
            epsilon=norm.epsilon,
        )
        self._dispatcher.call(
            KernelCall(rowwise.add_norm, arguments, rowwise.TOKENS_PER_TASK), x.shape[0]
        )
        return out, summed

    def activate(self, x: Tensor, kind: Activation, *, gated: bool) -> Tensor:
        if gated:
            gate, values = x.chunk(2, dim=1)
            return self._activate(gate, values, kind)
        return self._activate(x, None, kind)

    def gate(self, x: Tensor, gate: Tensor, kind: Activation) -> Tensor:
        return self._activate(gate, x, kind)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return self._activate(x, None, Activation.IDENTITY, factor)

    def scale_logits(self, logits: Tensor, factor: float) -> Tensor:
        return self.scale(logits, factor)  # a kernel call, which multi-step decode can replay

    def copy(self, x: Tensor, out: Tensor) -> None:
        self._activate(x, None, Activation.IDENTITY, out=out)

    def concatenate(self, pieces: Sequence[Tensor]) -> Tensor:
        widths = [x.shape[1] for x in pieces]
        out = self._dispatcher.new(len(pieces[0]), sum(widths))
        for x, columns in zip(pieces, out.split(widths, dim=1), strict=True):
            self.copy(x, columns)
        return out

    def pick(self, x: Tensor, columns: Tensor) -> Tensor:
        out = self._dispatcher.new(len(x), len(columns))
        arguments = column_kernels.Pick(x, columns, out, len(columns))
        self._dispatcher.call(KernelCall(column_kernels.pick, arguments, 1), len(x))
        return out

    def _activate(
        self,
        x: Tensor,
        values: Tensor | None,
        kind: Activation,
        factor: float = 1.0,
        out: Tensor | None = None,
    ) -> Tensor:
        rows, width = (x if values is None else values).shape
        out = self._dispatcher.new(rows, width) if out is None else out
        arguments = rowwise.Activate(
            x=x,
            values=values,
            out=out,
            width=width,
            kind=kind,
            one_column=x.shape[1] == 1,
            factor=factor,
        )
        self._dispatcher.call(
            KernelCall(rowwise.activate, arguments, rowwise.TOKENS_PER_TASK), rows
        )
        return out

    def keep_wanted(self, batch: Batch, *activations: Tensor) -> tuple[Batch, Sequence[Tensor]]:
        if recording := self._dispatcher.recording:
            recording.begin_tail(activations)
        return super().keep_wanted(batch, *activations)

    def low_rank(self, x: Tensor, out: Tensor, table: AdapterTable, batch: Batch) -> None:
        if batch.adapter_slots is None:
            return
        rows, (_, targets, max_rank, inputs) = x.shape[0], table.downs.shape
        arguments = low_rank.LowRank(
            x=x,
            inner=self._dispatcher.new(rows, targets * max_rank),
            out=out,
            slots=batch.adapter_slots,
            downs=table.downs,
            ups=table.ups,
            ranks=table.ranks,
            owners=table.owners,
            targets=targets,
            max_rank=max_rank,
            inputs=inputs,
            outputs=out.shape[1],
            parts=self.threads,
        )
        for kernel in low_rank.shrink, low_rank.expand:
            self._dispatcher.call(
                KernelCall(kernel, arguments, low_rank.TOKENS_PER_TASK, self.threads), rows
            )

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        return self._dispatcher.gather(x, widths)

    def sum_ranks(self, x: Tensor) -> Tensor:
        return self._dispatcher.sum_ranks(x)

    def summarise(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        rows, width = _logits_shape(logits)
        normalisers, means = torch.empty(rows), torch.empty(rows)
        arguments = sampling.Summarise(logits, width, normalisers, means)
        self._dispatcher.call(KernelCall(sampling.summarise, arguments, 1), rows)
        return normalisers, means

    def keep_best(self, logits: Tensor, keys: Tensor, limits: Tensor, *, by_mass: bool) -> None:
        rows, width = _logits_shape(logits)
        arguments = sampling.KeepBest(logits, keys, width, limits, by_mass)
        self._dispatcher.call(KernelCall(sampling.keep_best, arguments, 1), rows)

    def keep_allowed(self, logits: Tensor, masks: Tensor) -> None:
        rows, width = _logits_shape(logits)
        arguments = sampling.KeepAllowed(logits, width, masks, masks.shape[1])
        self._dispatcher.call(KernelCall(sampling.keep_allowed, arguments, 1), rows)

    def likeliest(self, logits: Tensor, count: int) -> Tensor:
        rows, width = _logits_shape(logits)
        ids = torch.empty(rows, min(count, width), dtype=torch.int64)
        counts = torch.full((rows,), ids.shape[1])
        arguments = sampling.Likeliest(logits, width, counts, ids, ids.shape[1])
        self._dispatcher.call(KernelCall(sampling.likeliest, arguments, 1), rows)
        return ids

    def choose(self, logits: Tensor, streams: Tensor) -> Tensor:
        rows, width = _logits_shape(logits)
        tokens = torch.empty(rows, dtype=torch.int64)
        self._dispatcher.call(
            KernelCall(sampling.choose, sampling.Choose(logits, width, streams, tokens), 1), rows
        )
        return tokens


def _logits_shape(logits: Tensor) -> tuple[int, int]:
    rows, width = logits.shape
    if width > sampling.MAX_VOCABULARY:
        raise ValueError(f"a vocabulary of {width} tokens exceeds {sampling.MAX_VOCABULARY}")
    return rows, width
