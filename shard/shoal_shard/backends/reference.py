"""The readable definition of every operation, in plain torch, for any device."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from shoal_shard.backends import noise
from shoal_shard.backends.base import Activation, AttentionSpec, Backend, KVCache, Matrix, Norm
from shoal_shard.batch import Batch
from shoal_shard.config import ShardConfig
from shoal_shard.hardware.ranks import RankGroup

# The most attention scores held at once, which bounds the memory that a long chunk needs.
_MOST_SCORES = 1 << 26


class ReferenceBackend(Backend):
    """The cache is [blocks, block size, KV heads, head size], for keys and for values."""

    name = "reference"
    block_size = 32

    def __init__(self, config: ShardConfig, group: RankGroup, dtype: torch.dtype) -> None:
        super().__init__(config, group, dtype)
        torch.set_num_threads(self.threads)

    def matrix(self, weight: Tensor, bias: Tensor | None, *, exact: bool = False) -> Matrix:
        data = weight.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)
        if bias is not None:
            bias = bias.to(self.device, self.dtype, copy=True)
        return Matrix(weight.shape[0], weight.shape[1], data, bias)

    def embed(self, ids: Tensor, table: Matrix, first_id: int = 0, scale: float = 1.0) -> Tensor:
        index = ids - first_id
        nearest = index.clamp(0, table.outputs - 1)
        return table.data[nearest].masked_fill_((index != nearest)[:, None], 0) * scale

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return functional.linear(x, matrix.data, matrix.bias)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        summed = x if residual is None else x + residual
        y = summed.float().unflatten(1, (-1, len(norm.weight)))
        if norm.centered:
            y = y - y.mean(-1, keepdim=True)
        y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + norm.epsilon) * norm.weight
        if norm.bias is not None:
            y = y + norm.bias
        return y.flatten(1).to(self.dtype), summed

    def activate(self, x: Tensor, kind: Activation, *, gated: bool) -> Tensor:
        if gated:
            gate, value = x.chunk(2, dim=1)
            return self.activate(gate, kind, gated=False) * value
        if kind == Activation.SILU:
            return functional.silu(x)
        if kind == Activation.RELU:
            return functional.relu(x)
        return functional.gelu(x, approximate="tanh" if kind == Activation.GELU_TANH else "none")

    def block_bytes(self, spec: AttentionSpec) -> int:
        return 2 * self.block_size * spec.kv_heads * spec.head_size * self.dtype.itemsize

    def new_cache(self, spec: AttentionSpec, blocks: int) -> KVCache:
        shape = (2, blocks, self.block_size, spec.kv_heads, spec.head_size)
        return KVCache(*torch.empty(shape, dtype=self.dtype, device=self.device))

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch
    ) -> Tensor:
        q, k, v = (x.unflatten(1, (-1, spec.head_size)) for x in (q, k, v))
        if spec.rotary is not None:
            q, k = (_rotate(x, spec.rotary[batch.positions]) for x in (q, k))
        # A masked position gets a weight of 0, but 0 times NaN is NaN. So a value that is not
        # finite would spoil the earlier positions of its chunk, which other sequences may share.
        # It is cached as zeros under a NaN key, which reaches just the queries that attend to it.
        broken = ~v.isfinite().all(-1, keepdim=True)
        k, v = k.masked_fill(broken, math.nan), v.masked_fill(broken, 0)
        real = batch.slots >= 0
        cache.keys.flatten(0, 1)[batch.slots[real]] = k[real]
        cache.values.flatten(0, 1)[batch.slots[real]] = v[real]

        kv_head = (
            torch.arange(spec.heads, device=self.device) + spec.group_offset
        ) // spec.group_size
        out, first = torch.zeros_like(q), 0
        for row, start, count in batch.entries:
            blocks = batch.block_tables[row, : math.ceil((start + count) / self.block_size)]
            keys, values = (x[blocks].flatten(0, 1)[: start + count, kv_head] for x in cache)
            piece = max(1, _MOST_SCORES // (spec.heads * len(keys)))
            for done in range(0, count, piece):
                upto = min(count, done + piece)
                tokens, seen = slice(first + done, first + upto), slice(start + upto)
                out[tokens] = _attention(q[tokens], keys[seen], values[seen], spec)
            first += count
        return out.flatten(1)

    def summarise(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return logits.logsumexp(1), (logits.softmax(1) * logits.nan_to_num(neginf=0.0)).sum(1)

    def keep_best(self, logits: Tensor, keys: Tensor, limits: Tensor, *, by_mass: bool) -> None:
        weights = logits.softmax(1) if by_mass else (logits > -math.inf).float()
        # Map the float keys to integers that sort the same way. Then find the cut-off by binary
        # search, one bit at a time from the highest.
        bits = (keys + 0.0).view(torch.int32).long()
        ranks = torch.where(bits < 0, ~bits, bits + 2**31)
        cutoff = torch.zeros_like(ranks[:, :1])
        for bit in reversed(range(32)):
            reached = (weights * (ranks >= cutoff + 2**bit)).sum(1) >= limits
            cutoff += reached[:, None] * 2**bit
        active = (limits > 0) & (limits < (1 if by_mass else logits.shape[1]))
        logits.masked_fill_((ranks < cutoff) & active[:, None], -math.inf)

    def choose(self, logits: Tensor, streams: Tensor) -> Tensor:
        peaks = logits.amax(1, keepdim=True)
        scores = (logits - peaks) + noise.gumbel(streams, logits.shape[1])
        return torch.where(peaks[:, 0].isfinite(), scores.argmax(1), -1)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    """RoPE. x is [tokens, heads, head size] and angles [tokens, rotated columns]."""
    cos, sin = angles[:, None].chunk(2, dim=-1)
    a, b = x[..., : angles.shape[1]].chunk(2, dim=-1)
    rest = x[..., angles.shape[1] :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(x.dtype)


def _attention(q: Tensor, keys: Tensor, values: Tensor, spec: AttentionSpec) -> Tensor:
    """All are [tokens, heads, head size], and the queries belong to the last tokens."""
    scores = torch.einsum("qhd,khd->hqk", q.float(), keys.float()) * spec.scale
    if spec.soft_cap:
        scores = torch.tanh(scores / spec.soft_cap) * spec.soft_cap
    positions = torch.arange(len(keys), device=q.device)
    distance = positions[-len(q) :, None] - positions
    scores.masked_fill_((distance < 0) | (distance >= (spec.window or len(keys))), -math.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values.float()).to(q.dtype)
