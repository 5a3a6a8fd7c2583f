"""The tensor-parallel layers that architectures are assembled from. A rank reads only its part.

A block is a ColumnLinear, whose outputs are split among the ranks, then something that works on
those columns alone, then a RowLinear, which gives every rank the whole result.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shoal_shard.backends.base import Activation, AttentionSpec, Norm
from shoal_shard.batch import Batch
from shoal_shard.config import StartupError
from shoal_shard.models.base import PagedAttention, Parts

_ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "relu": Activation.RELU,
}


class Stored(NamedTuple):
    """A linear layer as the checkpoint has it."""

    name: str
    outputs: int
    inputs: int
    bias: bool = False
    transposed: bool = False  # [inputs, outputs], as in GPT-2

    def weight_part(self, parts: Parts, outputs: range, inputs: range) -> Tensor:
        read, name = parts.checkpoint.read, f"{self.name}.weight"
        if self.transposed:
            return read(name, (self.inputs, self.outputs), inputs, outputs).T
        return read(name, (self.outputs, self.inputs), outputs, inputs)

    def bias_part(self, parts: Parts, outputs: range) -> Tensor:
        if not self.bias:
            return torch.zeros(len(outputs))
        return parts.checkpoint.read(f"{self.name}.bias", (self.outputs,), outputs).float()


def scaled(span: range, factor: int, offset: int = 0) -> range:
    return range(span.start * factor + offset, span.stop * factor + offset)


def load_norm(
    parts: Parts, name: str, size: int, epsilon: float, *, centered: bool = False
) -> Norm:
    """RMSNorm, or LayerNorm with its bias if `centered`."""

    def read(kind: str) -> Tensor:
        tensor = parts.checkpoint.read(f"{name}.{kind}", (size,))
        return tensor.to(parts.backend.device, torch.float32, copy=True)

    return Norm(read("weight"), read("bias") if centered else None, epsilon, centered)


class ColumnLinear:
    """Some outputs of each of several layers with one input, side by side in one product."""

    def __init__(self, parts: Parts, pieces: Sequence[tuple[Stored, range]]) -> None:
        self._backend = parts.backend
        weights = [layer.weight_part(parts, span, range(layer.inputs)) for layer, span in pieces]
        bias = None
        if any(layer.bias for layer, _ in pieces):
            bias = torch.cat([layer.bias_part(parts, span) for layer, span in pieces])
        self._matrix = parts.backend.matrix(torch.cat(weights), bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._backend.linear(x, self._matrix)


class RowLinear:
    """A layer whose inputs are split among the ranks, as `spans` says.

    Each rank multiplies its own inputs and the results are added. Where sums must stay whole, the
    inputs are gathered and each rank computes some of the outputs, which are gathered in turn.
    """

    def __init__(self, parts: Parts, layer: Stored, spans: Sequence[range]) -> None:
        backend = self._backend = parts.backend
        rank, shares = backend.group.rank, backend.group.split(layer.outputs)
        self._input_widths = [len(span) for span in spans]
        self._output_widths = [len(share) for share in shares]
        if backend.whole_sums:
            outputs, inputs, biased = shares[rank], range(layer.inputs), layer.bias
        else:
            outputs, inputs, biased = range(layer.outputs), spans[rank], layer.bias and rank == 0
        bias = layer.bias_part(parts, outputs) if biased else None
        self._matrix = backend.matrix(layer.weight_part(parts, outputs, inputs), bias)

    def __call__(self, x: Tensor) -> Tensor:
        backend = self._backend
        if not backend.whole_sums:
            return backend.sum_ranks(backend.linear(x, self._matrix))
        whole = backend.gather(x, self._input_widths)
        return backend.gather(backend.linear(whole, self._matrix), self._output_widths)


class Vocabulary:
    """An embedding table or an output head, split by token. Tied weights are one of these."""

    def __init__(self, parts: Parts, name: str, hidden_size: int) -> None:
        backend = self._backend = parts.backend
        layer = Stored(name, parts.config.vocab_size, hidden_size)
        spans = backend.group.split(layer.outputs)
        self._widths, mine = [len(span) for span in spans], spans[backend.group.rank]
        self._first_id = mine.start
        self._matrix = backend.matrix(layer.weight_part(parts, mine, range(hidden_size)), None)

    def embed(self, ids: Tensor, scale: float = 1.0) -> Tensor:
        # One rank has each token and the rest add zeros, so the sum is exact.
        return self._backend.sum_ranks(
            self._backend.embed(ids, self._matrix, self._first_id, scale)
        )

    def logits(self, hidden: Tensor) -> Tensor:
        return self._backend.gather(
            self._backend.linear(hidden, self._matrix), self._widths
        ).float()


class Heads:
    """This rank's attention heads, and the KV heads that they read. Ranks may share a KV head."""

    def __init__(self, parts: Parts, heads: int, kv_heads: int, size: int) -> None:
        group = parts.backend.group
        spans = group.split(heads)
        self.size = size
        self.group_size = heads // kv_heads
        self.query = mine = spans[group.rank]
        self.kv = range(mine.start // self.group_size, (mine.stop - 1) // self.group_size + 1)
        self.query_columns, self.kv_columns = scaled(mine, size), scaled(self.kv, size)
        self.all_columns = [scaled(span, size) for span in spans]


class SelfAttention:
    def __init__(
        self,
        parts: Parts,
        heads: Heads,
        qkv: Sequence[tuple[Stored, range]],
        out: Stored,
        *,
        scale: float | None = None,
        rotary: Tensor | None = None,
        window: int | None = None,
        soft_cap: float | None = None,
    ) -> None:
        """`qkv` lists this rank's queries, then its keys, then its values."""
        self._qkv = ColumnLinear(parts, qkv)
        self._out = RowLinear(parts, out, heads.all_columns)
        self._widths = [len(heads.query_columns), len(heads.kv_columns), len(heads.kv_columns)]
        spec = AttentionSpec(
            heads=len(heads.query),
            kv_heads=len(heads.kv),
            group_size=heads.group_size,
            group_offset=heads.query.start % heads.group_size,
            head_size=heads.size,
            scale=heads.size**-0.5 if scale is None else scale,
            window=window,
            soft_cap=soft_cap,
            rotary=rotary,
        )
        self._attention = PagedAttention(parts.backend, spec)
        parts.attentions.append(self._attention)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = self._qkv(x).split(self._widths, dim=1)
        return self._out(self._attention(q, k, v, batch))


class FeedForward:
    def __init__(self, parts: Parts, up: Sequence[Stored], down: Stored, activation: str) -> None:
        """`up` is one layer, or a gate and the layer that it gates."""
        if activation not in _ACTIVATIONS:
            raise StartupError(f"activation {activation} is not one of {', '.join(_ACTIVATIONS)}")
        self._backend = parts.backend
        spans = parts.backend.group.split(down.inputs)
        self._up = ColumnLinear(parts, [(layer, spans[parts.backend.group.rank]) for layer in up])
        self._down = RowLinear(parts, down, spans)
        self._activation, self._gated = _ACTIVATIONS[activation], len(up) == 2

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._backend.activate(self._up(x), self._activation, gated=self._gated))
