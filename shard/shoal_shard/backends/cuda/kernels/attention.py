# mypy: allow-untyped-decorators
"""Causal grouped-query attention over the paged cache, for any mix of prefill chunks and decodes.

A *program* is Triton's word for one instance of a kernel. It computes one tile, whose rows are
(token, query head) pairs that share a KV head, so each key is loaded once for the whole group.

- A *short* entry, such as a decode, has pairs that all fit in one small tile. One program for each
  would leave the GPU idle, so its keys are split among several programs, and `_merge` combines
  their partial results (split-KV, as in Flash-Decoding).
- A *long* entry takes as many large tiles as it needs, as in FlashAttention.

Each kernel skips entries of the other kind, and empty ones. Only positions that a sequence has
written are ever loaded, so stale data in its blocks does no harm.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal_shard.arithmetic import ceil_div
from shoal_shard.backends.base import AttentionSpec, KVCache
from shoal_shard.backends.cuda.kernels.rotary import rotate_and_cache
from shoal_shard.batch import Batch

_BUSY_PROGRAMS = 512  # about four for each multiprocessor of a large GPU
_FEWEST_SPLITS = 4  # so that one long sequence does not hold up a full batch
_MOST_SPLITS = tl.constexpr(32)
_SHORTEST_SPLIT = tl.constexpr(128)  # in positions; a multiple of every _Tiles.keys
_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_WINDOW = 1 << 30


class _Tiles(NamedTuple):
    columns: int  # the head size, padded
    short_rows: int  # (token, head) pairs in a short entry's tile
    long_rows: int
    keys: int  # keys loaded in each iteration
    warps: int


@cache
def _tiles(head_size: int, group_size: int, item_size: int) -> _Tiles:
    """Tile sizes that fit in 99 KiB of shared memory, which every GPU since Ampere offers."""
    columns = max(16, triton.next_power_of_2(head_size))
    row_bytes = columns * item_size
    return _Tiles(
        columns=columns,
        short_rows=max(16, triton.next_power_of_2(group_size)),
        long_rows=max(16, min(128, 32768 // row_bytes)) if item_size == 2 else 16,
        keys=max(16, min(64, 16384 // row_bytes)) if item_size == 2 else 16,
        warps=8 if row_bytes >= 256 else 4,
    )


def attend(
    q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch
) -> Tensor:
    # The output overwrites the rotated queries, so padding rows never hold uninitialised memory.
    x = rotate_and_cache(q, k, v, spec, cache, batch)
    tokens, entries = x.shape[0], batch.rows.shape[0]
    tiles = _tiles(spec.head_size, spec.group_size, x.element_size())
    short = tiles.short_rows // spec.group_size  # the most tokens in a short entry
    layout = {"x": x, "query_starts": batch.query_starts, "positions": batch.positions}
    pages = {
        "keys": cache.keys,
        "values": cache.values,
        "rows": batch.rows,
        "block_tables": batch.block_tables,
        "table_stride": batch.block_tables.stride(0),
    }
    sizes = {
        "HEADS": spec.heads,
        "SIZE": spec.head_size,
        "COLUMNS": tiles.columns,
        "SHORT": short,
        "WINDOW": min(spec.window or _NO_WINDOW, _NO_WINDOW),
    }
    shared = sizes | {
        "scale": float(spec.scale),
        "KV_HEADS": spec.kv_heads,
        "GROUP": spec.group_size,
        "OFFSET": spec.group_offset,
        "SOFT_CAP": float(spec.soft_cap or 0),
        "BLOCK": cache.keys.shape[1],
        "KEYS": tiles.keys,
        "num_stages": 2,
    }

    longest = batch.block_tables.shape[1] * cache.keys.shape[1]
    splits = max(_FEWEST_SPLITS, _BUSY_PROGRAMS // (entries * spec.kv_heads))
    splits = min(splits, _MOST_SPLITS.value, ceil_div(longest, _SHORTEST_SPLIT.value))
    parts = entries * short * spec.heads * splits
    sums = x.new_empty(parts, spec.head_size, dtype=torch.float32)
    # Each split's highest score, and its sum of exponentials.
    weights = x.new_empty(parts, 2, dtype=torch.float32)
    _attend_short[entries, spec.kv_heads, splits](
        **layout, **pages, sums=sums, weights=weights, ROWS=tiles.short_rows, **shared
    )
    _merge[entries, spec.heads](**layout, sums=sums, weights=weights, splits=splits, **sizes)

    if tokens > short:
        count = tokens * spec.group_size // tiles.long_rows + entries
        _attend_long[count, spec.kv_heads](
            **layout,
            **pages,
            entries=entries,
            ROWS=tiles.long_rows,
            num_warps=tiles.warps,
            **shared,
        )
    return x


@triton.jit
def _attend_short(
    x: tl.tensor,
    query_starts: tl.tensor,
    positions: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    sums: tl.tensor,  # [entries, SHORT, HEADS, splits, SIZE]
    weights: tl.tensor,  # [entries, SHORT, HEADS, splits, 2]
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    OFFSET: tl.constexpr,
    SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    BLOCK: tl.constexpr,
    SHORT: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    entry, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first = tl.load(query_starts + entry)
    count = tl.load(query_starts + entry + 1) - first
    if (count == 0) | (count > SHORT):
        return
    start, splits = tl.load(positions + first), tl.num_programs(2)
    oldest, span = _split_keys(start, count, splits, WINDOW)
    low = oldest + split * span
    if low >= start + count:
        return

    pairs, columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    tokens, heads = pairs // GROUP, kv_head * GROUP + pairs % GROUP - OFFSET
    real = (tokens < count) & (heads >= 0) & (heads < HEADS)
    cells = real[:, None] & (columns < SIZE)
    queries = x + ((first + tokens).to(tl.int64) * HEADS + heads)[:, None] * SIZE + columns
    table = block_tables + tl.load(rows + entry).to(tl.int64) * table_stride
    total, peak, mass = _accumulate(
        tl.load(queries, cells, 0.0), start + tokens, low, tl.minimum(low + span, start + count),
        keys + kv_head * SIZE, values + kv_head * SIZE, table, scale,
        KV_HEADS, SIZE, WINDOW, SOFT_CAP, BLOCK, ROWS, KEYS, COLUMNS,
    )  # fmt: skip
    parts = ((entry.to(tl.int64) * SHORT + tokens) * HEADS + heads) * splits + split
    tl.store(sums + parts[:, None] * SIZE + columns, total, cells)
    tl.store(weights + 2 * parts, peak, real)
    tl.store(weights + 2 * parts + 1, mass, real)


@triton.jit
def _split_keys(
    start: tl.tensor, count: tl.tensor, splits: tl.tensor, WINDOW: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The oldest position that a short entry attends to, and the positions in each split."""
    oldest = tl.maximum(start + 1 - WINDOW, 0)
    return oldest, tl.cdiv(start + count - oldest, splits * _SHORTEST_SPLIT) * _SHORTEST_SPLIT


@triton.jit(do_not_specialize=["splits"])
def _merge(
    x: tl.tensor,
    query_starts: tl.tensor,
    positions: tl.tensor,
    sums: tl.tensor,
    weights: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SHORT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    entry, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    first = tl.load(query_starts + entry)
    count = tl.load(query_starts + entry + 1) - first
    if (count == 0) | (count > SHORT):
        return
    start = tl.load(positions + first)
    oldest, span = _split_keys(start, count, splits, WINDOW)
    split, columns = tl.arange(0, _MOST_SPLITS), tl.arange(0, COLUMNS)
    written = split < tl.cdiv(start + count - oldest, span)
    cells = written[:, None] & (columns < SIZE)[None, :]
    for token in range(count):
        parts = ((entry * SHORT + token) * HEADS + head) * splits + split
        peaks = tl.load(weights + 2 * parts, written, float("-inf"))
        shares = tl.exp2(peaks - tl.max(peaks, 0))
        mass = tl.sum(shares * tl.load(weights + 2 * parts + 1, written, 0.0), 0)
        totals = tl.load(sums + parts[:, None] * SIZE + columns[None, :], cells, 0.0)
        out = x + ((first + token).to(tl.int64) * HEADS + head) * SIZE + columns
        tl.store(out, tl.sum(totals * shares[:, None], 0) / mass, columns < SIZE)


@triton.jit(do_not_specialize=["entries"])
def _attend_long(
    x: tl.tensor,
    query_starts: tl.tensor,
    positions: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    entries: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    OFFSET: tl.constexpr,
    SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    BLOCK: tl.constexpr,
    SHORT: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # Late tiles have the most keys to read, so they go first.
    tile, kv_head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)
    entry = _entry_of(tile, query_starts, entries, GROUP, ROWS)
    first = tl.load(query_starts + entry)
    count = tl.load(query_starts + entry + 1) - first
    first_pair = (tile - (first * GROUP // ROWS + entry)) * ROWS
    if (count <= SHORT) | (first_pair >= count * GROUP):
        return
    start = tl.load(positions + first)
    low = tl.maximum(start + first_pair // GROUP + 1 - WINDOW, 0)
    high = start + tl.minimum(tl.cdiv(first_pair + ROWS, GROUP), count)

    pairs, columns = first_pair + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    tokens, heads = pairs // GROUP, kv_head * GROUP + pairs % GROUP - OFFSET
    cells = ((tokens < count) & (heads >= 0) & (heads < HEADS))[:, None] & (columns < SIZE)
    queries = x + ((first + tokens).to(tl.int64) * HEADS + heads)[:, None] * SIZE + columns
    table = block_tables + tl.load(rows + entry).to(tl.int64) * table_stride
    total, _, mass = _accumulate(
        tl.load(queries, cells, 0.0), start + tokens, low, high,
        keys + kv_head * SIZE, values + kv_head * SIZE, table, scale,
        KV_HEADS, SIZE, WINDOW, SOFT_CAP, BLOCK, ROWS, KEYS, COLUMNS,
    )  # fmt: skip
    tl.store(queries, total / mass[:, None], cells)


@triton.jit
def _entry_of(
    tile: tl.tensor,
    query_starts: tl.tensor,
    entries: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """Finds the entry that a tile belongs to, by binary search.

    Entry e's tiles are numbered from (index of its first pair) // ROWS + e. That gives every entry
    enough numbers without a prefix sum, and leaves some tiles empty.
    """
    low, high = entries * 0, entries
    while high - low > 1:
        middle = (low + high) // 2
        begun = tl.load(query_starts + middle) * GROUP // ROWS + middle <= tile
        low, high = tl.where(begun, middle, low), tl.where(begun, high, middle)
    return low


@triton.jit
def _accumulate(
    q: tl.tensor,  # [ROWS, COLUMNS]
    q_positions: tl.tensor,  # [ROWS]
    low: tl.tensor,
    high: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The online softmax over positions `low` to `high`.

    Returns, for each row, the unnormalised weighted sum of values, the highest score (scaled by
    log2(e), for exp2), and the sum of the weights.
    """
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    peak = tl.full((ROWS,), -1e30, tl.float32)  # not -inf, or a fully masked row would be NaN
    columns = tl.arange(0, COLUMNS)[None, :]
    for base in range(low, high, KEYS):
        seen = base + tl.arange(0, KEYS)
        real = seen < high
        slots = tl.load(table + seen // BLOCK, real, 0).to(tl.int64) * BLOCK + seen % BLOCK
        offsets = slots[:, None] * (KV_HEADS * SIZE) + columns
        cells = real[:, None] & (columns < SIZE)
        k, v = tl.load(keys + offsets, cells, 0.0), tl.load(values + offsets, cells, 0.0)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if SOFT_CAP > 0:  # logit soft-capping, with tanh(z) = 2 sigmoid(2z) - 1
            scores = (2 * tl.sigmoid(scores * (2 * scale / SOFT_CAP)) - 1) * (SOFT_CAP * _LOG2_E)
        else:
            scores *= scale * _LOG2_E
        # The causal mask also covers positions past `high`: a split ends on a multiple of KEYS,
        # unless it ends after the last query.
        distances = q_positions[:, None] - seen[None, :]
        scores = tl.where((distances >= 0) & (distances < WINDOW), scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = tl.dot(shares.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
        mass, peak = mass * decay + tl.sum(shares, 1), new_peak
    return total, peak, mass
