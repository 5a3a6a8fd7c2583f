"""Turns back-end operations into kernel calls.

A call runs at once, unless a forward pass is being recorded. Then it joins a program that is
replayed for every later step, at any number of tokens, with no Python between layers.
"""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from shoal_shard.backends.base import Activation, AttentionSpec, Backend, KVCache, Matrix, Norm
from shoal_shard.backends.cpu import memory, tiles
from shoal_shard.backends.cpu.kernels import attention, linear, rowwise, sampling
from shoal_shard.backends.cpu.packing import FORMATS, layout, pack_matrix
from shoal_shard.backends.cpu.program import SCRATCH_FLOATS, KernelCall, Program, Team
from shoal_shard.backends.cpu.shared_memory import SharedMemory
from shoal_shard.batch import Batch
from shoal_shard.config import ShardConfig
from shoal_shard.hardware import host
from shoal_shard.hardware.ranks import RankGroup

_BAND_BYTES = 512 << 10  # of a product's input rows: about half a core's L2 cache


class CpuBackend(Backend):
    """Activations and sums are float32. Weights are never widened, which would change no result."""

    name = "cpu"
    block_size = attention.BLOCK
    whole_sums = True

    def __init__(self, config: ShardConfig, group: RankGroup, dtype: torch.dtype) -> None:
        super().__init__(config, group, torch.float32)
        self._weight_dtype = dtype
        self._cache_dtype = torch.float32 if dtype == torch.float32 else torch.float16
        self._quantizes = config.quantize == "int8"
        self._arena = memory.WeightArena()
        self._shared = SharedMemory.connect(group)
        self._team = Team(self.threads)
        self._recording: tuple[Program, memory.BufferPool] | None = None
        torch.set_num_threads(1)  # torch's own threads would spin on the team's cores

    @property
    def in_collective(self) -> bool:
        return self._shared.waiting if self._shared else self.group.waiting

    def free_memory(self) -> int:
        return host.cache_allowance(self.group.host_ranks)

    def compile(
        self, forward: Callable[[Batch], Tensor], largest: Batch
    ) -> Callable[[Batch], Tensor]:
        if self.group.size > 1 and not self._shared:
            return forward  # collectives between hosts go through Python
        recording = self._recording = Program(), memory.BufferPool()
        try:
            hidden = forward(largest)
        finally:
            self._recording = None

        def replay(batch: Batch) -> Tensor:
            tokens = batch.positions.shape[0]
            self._run(recording[0], tokens, batch.rows.shape[0])
            return hidden[:tokens]

        return replay

    def _new(self, rows: int, width: int) -> Tensor:
        if self._recording:
            return self._recording[1].take(rows, width)
        return memory.activations(rows, width)

    def _call(self, call: KernelCall, rows: int, sequences: int = 0) -> None:
        if self._recording:
            self._recording[0].append(call)
            return
        program = Program()
        program.append(call)
        one_task = rows <= call.rows_per_task and call.parts == 1
        self._run(program, rows, sequences, alone=one_task)

    def _run(self, program: Program, rows: int, sequences: int, *, alone: bool = False) -> None:
        self._team.run(program, rows, sequences, alone=alone)
        if self._shared:
            self._shared.check()

    def matrix(self, weight: Tensor, bias: Tensor | None, *, exact: bool = False) -> Matrix:
        dtype = self._weight_dtype
        if dtype == torch.float32 and weight.dtype in FORMATS:
            dtype = weight.dtype
        if self._quantizes and not exact:
            dtype = torch.uint8
        return pack_matrix(weight, bias, dtype, self._arena)

    def embed(self, ids: Tensor, table: Matrix, first_id: int = 0, scale: float = 1.0) -> Tensor:
        out = self._new(ids.shape[0], table.inputs)
        format, _, _, panel_stride, offsets = layout(table.outputs, table.inputs, table.data.dtype)
        arguments = linear.Embed(
            *(ids, out, table.data, first_id, table.outputs, table.inputs, scale),
            *(format, panel_stride, offsets),
        )
        self._call(KernelCall(linear.embed, arguments, 1), ids.shape[0])
        return out

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        rows, packed = x.shape[0], layout(matrix.outputs, matrix.inputs, matrix.data.dtype)
        if packed.format == tiles.INT8:
            exact, x = x, self._new(rows, packed.steps * tiles.GROUP_WORDS)
            quantize = linear.Quantize(exact, x, matrix.inputs, rowwise.BAND)
            self._call(KernelCall(linear.quantize, quantize, rowwise.BAND), rows)
        out = self._new(rows, matrix.outputs)
        band = max(1, _BAND_BYTES // (4 * x.shape[1]) // 48) * 48
        arguments = linear.Linear(x, out, matrix.data, matrix.bias, band, *packed)
        self._call(KernelCall(linear.linear, arguments, band, packed.panels), rows)
        return out

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        summed = self._new(*x.shape)
        arguments = rowwise.AddNorm(x, y, summed, None, x.shape[1], None, None, 0, 0, 0.0)
        self._call(KernelCall(rowwise.add_norm, arguments, rowwise.BAND), x.shape[0])
        return summed

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        out = self._new(*x.shape)
        summed = x if residual is None else self._new(*x.shape)
        arguments = rowwise.AddNorm(
            *(x, residual, summed, out, x.shape[1]),
            *(norm.weight, norm.bias, norm.weight.shape[0], norm.centered, norm.epsilon),
        )
        self._call(KernelCall(rowwise.add_norm, arguments, rowwise.BAND), x.shape[0])
        return out, summed

    def activate(self, x: Tensor, kind: Activation, *, gated: bool) -> Tensor:
        out = self._new(x.shape[0], x.shape[1] // 2 if gated else x.shape[1])
        arguments = rowwise.Activate(x, out, out.shape[1], kind, gated)
        self._call(KernelCall(rowwise.activate, arguments, rowwise.BAND), x.shape[0])
        return out

    def block_bytes(self, spec: AttentionSpec) -> int:
        floats = spec.kv_heads * self.block_size * (spec.head_size + _padded(spec))
        return floats * self._cache_dtype.itemsize

    def new_cache(self, spec: AttentionSpec, blocks: int) -> KVCache:
        pages, dtype = (blocks, spec.kv_heads), self._cache_dtype
        return KVCache(
            memory.untouched((*pages, spec.head_size, self.block_size), dtype),
            memory.untouched((*pages, self.block_size, _padded(spec)), dtype),
        )

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch
    ) -> Tensor:
        out, item_size = self._new(*q.shape), self._cache_dtype.itemsize
        tile_tokens = max(1, attention.TILE_QUERIES // spec.group_size)
        arguments = attention.Attention(
            *(q, k, v, out, batch.positions, batch.slots, batch.query_starts, batch.rows),
            block_tables=batch.block_tables,
            table_width=batch.block_tables.stride(0),
            keys=cache.keys,
            values=cache.values,
            key_offsets=_offsets(spec.head_size, self.block_size, item_size),
            value_offsets=_offsets(self.block_size, _padded(spec), item_size),
            page_offsets=_offsets(max(spec.head_size, self.block_size), tiles.PANEL, item_size),
            item_size=item_size,
            rotary=spec.rotary,
            rotary_size=0 if spec.rotary is None else spec.rotary.shape[1],
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            group_size=spec.group_size,
            group_offset=spec.group_offset,
            head_size=spec.head_size,
            padded_size=_padded(spec),
            tile_tokens=tile_tokens,
            window=spec.window or 1 << 40,
            scale=spec.scale,
            soft_cap=spec.soft_cap or 0.0,
        )
        sizes = q.shape[0], batch.rows.shape[0]
        self._call(KernelCall(attention.write_cache, arguments, attention.WRITE_BAND), *sizes)
        self._call(KernelCall(attention.attend, arguments, tile_tokens, spec.kv_heads, 1), *sizes)
        return out

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        if not self._shared:
            return self.group.gather(x, widths)
        out = self._new(x.shape[0], sum(widths))
        self._call(self._shared.call(x, out, widths, adds=False), x.shape[0])
        return out

    def sum_ranks(self, x: Tensor) -> Tensor:
        if not self._shared:
            return self.group.sum(x)
        out = self._new(*x.shape)
        self._call(self._shared.call(x, out, [x.shape[1]] * self.group.size, adds=True), x.shape[0])
        return out

    def summarise(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        rows, width = _logits_shape(logits)
        normalisers, means = torch.empty(rows), torch.empty(rows)
        arguments = sampling.Summarise(logits, width, normalisers, means)
        self._call(KernelCall(sampling.summarise, arguments, 1), rows)
        return normalisers, means

    def keep_best(self, logits: Tensor, keys: Tensor, limits: Tensor, *, by_mass: bool) -> None:
        rows, width = _logits_shape(logits)
        arguments = sampling.KeepBest(logits, keys, width, limits, by_mass)
        self._call(KernelCall(sampling.keep_best, arguments, 1), rows)

    def choose(self, logits: Tensor, streams: Tensor) -> Tensor:
        rows, width = _logits_shape(logits)
        tokens = torch.empty(rows, dtype=torch.int64)
        self._call(
            KernelCall(sampling.choose, sampling.Choose(logits, width, streams, tokens), 1), rows
        )
        return tokens


def _logits_shape(logits: Tensor) -> tuple[int, int]:
    rows, width = logits.shape
    if width > SCRATCH_FLOATS:
        raise ValueError(f"a vocabulary of {width} tokens exceeds {SCRATCH_FLOATS}")
    return rows, width


def _padded(spec: AttentionSpec) -> int:
    return memory.round_up(spec.head_size, max(tiles.PANEL, 16))


@cache
def _offsets(steps: int, width: int, item_size: int) -> Tensor:
    """The units of the first panel of a plain [steps, width] array."""
    units = torch.arange(0, tiles.PANEL * item_size, tiles.UNIT_BYTES)
    return (torch.arange(steps)[:, None] * width * item_size + units).flatten()
