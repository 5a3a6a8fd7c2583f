# mypy: allow-untyped-decorators
"""Applies RoPE to queries and keys, and writes keys and values to the cache, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from shoal_shard.arithmetic import ceil_div
from shoal_shard.backends.base import AttentionSpec, KVCache
from shoal_shard.batch import Batch

_HEADS_PER_PROGRAM = 8


def rotate_and_cache(
    q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch
) -> Tensor:
    """Returns the rotated queries, in a new contiguous tensor."""
    queries = q.new_empty(q.shape)
    _rotate_and_cache[q.shape[0], ceil_div(spec.heads, _HEADS_PER_PROGRAM)](
        q=q,
        q_stride=q.stride(0),
        k=k,
        k_stride=k.stride(0),
        v=v,
        v_stride=v.stride(0),
        queries=queries,
        keys=cache.keys,
        values=cache.values,
        positions=batch.positions,
        slots=batch.slots,
        rotary=spec.rotary,
        HEADS=spec.heads,
        KV_HEADS=spec.kv_heads,
        SIZE=spec.head_size,
        PADDED=1 << (spec.head_size - 1).bit_length(),
        HALF=0 if spec.rotary is None else spec.rotary.shape[1] // 2,
        TILE=_HEADS_PER_PROGRAM,
    )
    return queries


@triton.jit
def _rotate_and_cache(
    q: tl.tensor,
    q_stride: tl.tensor,
    k: tl.tensor,
    k_stride: tl.tensor,
    v: tl.tensor,
    v_stride: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rotary: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    HALF: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program takes TILE query heads of one token, and the KV heads with the same indices.

    There are never more KV heads than query heads, so a grid over query heads covers both.
    """
    token = tl.program_id(0).to(tl.int64)
    position, slot = tl.load(positions + token).to(tl.int64), tl.load(slots + token).to(tl.int64)
    heads = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.arange(0, PADDED)[None, :]
    cells = heads * SIZE + columns

    real = (heads < HEADS) & (columns < SIZE)
    query = _rotated(q + token * q_stride + cells, real, columns, rotary, position, HALF)
    tl.store(queries + token * (HEADS * SIZE) + cells, query, real)

    if (slot >= 0) & (tl.program_id(1) * TILE < KV_HEADS):
        cached = (heads < KV_HEADS) & (columns < SIZE)
        key = _rotated(k + token * k_stride + cells, cached, columns, rotary, position, HALF)
        value = tl.load(v + token * v_stride + cells, cached, 0.0)
        # As in the reference, a value that is not finite is cached as zeros under a NaN key.
        finite = tl.abs(value.to(tl.float32)) < float("inf")
        broken = tl.min(finite.to(tl.int32), 1)[:, None] == 0
        key, value = tl.where(broken, float("nan"), key), tl.where(broken, 0.0, value)
        tl.store(keys + slot * (KV_HEADS * SIZE) + cells, key, cached)
        tl.store(values + slot * (KV_HEADS * SIZE) + cells, value, cached)


@triton.jit
def _rotated(
    source: tl.tensor,
    real: tl.tensor,
    columns: tl.tensor,
    rotary: tl.tensor,
    position: tl.tensor,
    HALF: tl.constexpr,
) -> tl.tensor:
    x = tl.load(source, real, 0.0).to(tl.float32)
    if HALF > 0:
        left, turns = columns < HALF, columns < 2 * HALF
        angles = rotary + position * (2 * HALF) + columns % HALF
        cos, sin = tl.load(angles, turns, 1.0), tl.load(angles + HALF, turns, 0.0)
        partner = tl.load(source + tl.where(left, HALF, -HALF), real & turns, 0.0).to(tl.float32)
        x = x * cos + partner * tl.where(left, -sin, sin)
    return x
