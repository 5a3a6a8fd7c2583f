"""The reference back end. Every weight is dequantised as it loads."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from shoal_shard.backends.base import Backend
from shoal_shard.backends.reference import attention, experts, recurrent
from shoal_shard.backends.reference.activations import activation
from shoal_shard.backends.reference.sampling import ReferenceSampling
from shoal_shard.backends.specs import (
    Activation,
    AdapterTable,
    AttentionSpec,
    ConvolutionSpec,
    DeltaRuleSpec,
    ExpertsSpec,
    KVCache,
    LatentQueries,
    Matrix,
    Norm,
    Routes,
    RoutingSpec,
    StateSpaceSpec,
)
from shoal_shard.batch import Batch
from shoal_shard.config import ShardConfig
from shoal_shard.hardware.ranks import RankGroup
from shoal_shard.weight import Weight

# The choices of --kv-cache-dtype.
CACHE_DTYPES = {
    "int8": torch.int8,
    "fp8_e4m3fn": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


class ReferenceBackend(ReferenceSampling, Backend):
    """The cache is [blocks, block size, KV heads, head size], for keys and for values.

    An 8-bit cache has a scale for each head's key and for its value, at each position:
    [2, blocks, block size, KV heads] float32.
    """

    name = "reference"
    block_size = 32

    def __init__(self, config: ShardConfig, group: RankGroup, dtype: torch.dtype) -> None:
        super().__init__(config, group, dtype)
        torch.set_num_threads(self.threads)
        self.cache_dtype = CACHE_DTYPES[config.kv_cache_dtype] if config.kv_cache_dtype else dtype

    def matrix(self, weight: Tensor | Weight, bias: Tensor | None) -> Matrix:
        data = Weight.of(weight).dequantise(self.dtype, self.device)
        return Matrix(data.shape[0], data.shape[1], data, self._placed(bias))

    def stack(self, weights: Sequence[Weight], biases: Tensor | None) -> Matrix:
        data = Weight.join(weights).dequantise(self.dtype, self.device)
        outputs, inputs = weights[0].outputs, weights[0].inputs
        return Matrix(
            outputs, inputs, data.view(len(weights), outputs, inputs), self._placed(biases)
        )

    def _placed(self, bias: Tensor | None) -> Tensor | None:
        return None if bias is None else bias.to(self.device, self.dtype, copy=True)

    def embed(self, ids: Tensor, table: Matrix, first_id: int = 0, scale: float = 1.0) -> Tensor:
        index = ids - first_id
        nearest = index.clamp(0, table.outputs - 1)
        rows: Tensor = table.data[nearest]
        return rows.masked_fill_((index != nearest)[:, None], 0) * scale

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return functional.linear(x, matrix.data, matrix.bias)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        summed = x if residual is None else x + residual
        y = summed.float().unflatten(1, (-1, norm.weight.shape[-1]))
        if norm.centered:
            y = y - y.mean(-1, keepdim=True)
        y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + norm.epsilon) * norm.weight
        if norm.bias is not None:
            y = y + norm.bias
        return y.flatten(1).to(self.dtype), summed

    def activate(self, x: Tensor, kind: Activation, *, gated: bool) -> Tensor:
        if gated:
            gate, value = x.chunk(2, dim=1)
            return activation(gate, kind) * value
        return activation(x, kind)

    def gate(self, x: Tensor, gate: Tensor, kind: Activation) -> Tensor:
        return x * activation(gate, kind)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def route(self, logits: Tensor, spec: RoutingSpec) -> Routes:
        return experts.route(self.group.agree_on(logits), spec)

    def experts(self, x: Tensor, routes: Routes, spec: ExpertsSpec) -> Tensor:
        return experts.experts(x, routes, spec, self.gather, lambda stack, at: stack.data[at])

    def low_rank(self, x: Tensor, out: Tensor, table: AdapterTable, batch: Batch) -> None:
        assert batch.adapter_slots is not None
        experts.low_rank(x, out, table, batch.adapter_slots)

    def convolve(self, x: Tensor, spec: ConvolutionSpec, states: Tensor, batch: Batch) -> Tensor:
        summed = recurrent.convolve(x, spec, states, batch)
        return activation(summed, spec.activation).to(x.dtype)

    def delta_rule(
        self, qkv: Tensor, gates: Tensor, spec: DeltaRuleSpec, states: Tensor, batch: Batch
    ) -> Tensor:
        return recurrent.delta_rule(qkv, gates, spec, states, batch).to(qkv.dtype)

    def state_space(
        self, qkv: Tensor, steps: Tensor, spec: StateSpaceSpec, states: Tensor, batch: Batch
    ) -> Tensor:
        return recurrent.state_space(qkv, steps, spec, states, batch).to(qkv.dtype)

    def block_bytes(self, spec: AttentionSpec) -> int:
        scale_bytes = 4 if self.cache_dtype.itemsize == 1 else 0
        head_bytes = (spec.head_size + spec.value_size) * self.cache_dtype.itemsize
        return self.block_size * spec.kv_heads * (head_bytes + 2 * scale_bytes)

    def new_cache(self, spec: AttentionSpec, blocks: int) -> KVCache:
        heads = (blocks, self.block_size, spec.kv_heads)
        keys, values = (
            torch.empty(*heads, size, dtype=self.cache_dtype, device=self.device)
            for size in (spec.head_size, spec.value_size)
        )
        scales = torch.empty(2, *heads, device=self.device) if keys.itemsize == 1 else None
        return KVCache(keys, values, scales)

    def cache_by_head(self, cache: KVCache) -> list[Tensor]:
        scales = () if cache.scales is None else cache.scales.unbind()
        return [each.transpose(1, 2) for each in (cache.keys, cache.values, *scales)]

    def attend_cached(self, q: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch) -> Tensor:
        return attention.attend(q, spec, cache, batch)

    def write_cache(
        self, k: Tensor, v: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch
    ) -> None:
        attention.write_cache(k, v, spec, cache, batch)

    def attend_whole(
        self, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, batch: Batch
    ) -> Tensor:
        return attention.attend_whole(q, k, v, spec, batch)

    def stack_heads(self, weights: Sequence[Weight]) -> Matrix:
        return self.stack([weight.as_floats() for weight in weights], None)

    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        weights = stack.data.view(-1, stack.outputs, stack.inputs)
        heads = x.unflatten(1, (-1, stack.inputs)).transpose(0, 1)
        return torch.bmm(heads, weights.mT).transpose(0, 1).contiguous().flatten(1)

    def attend_latent(
        self,
        q: LatentQueries,
        k: Tensor,
        v: Tensor,
        spec: AttentionSpec,
        cache: KVCache,
        batch: Batch,
    ) -> Tensor:
        attention.write_cache(k, v, spec, cache, batch)
        return attention.attend(q.rotary, spec, cache, batch, q.latent)
