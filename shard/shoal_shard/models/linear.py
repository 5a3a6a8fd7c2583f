"""Matrices split among the ranks. A rank reads only its part of each.

A block is a Linear with some of the outputs, then something that works on those columns alone,
then a RowLinear, which gives every rank the whole result. Where the back end asks for whole sums,
every number is computed by one rank, in the same way for any number of ranks.
"""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shoal_shard.backends.base import Backend
from shoal_shard.batch import Batch
from shoal_shard.models.base import Parts
from shoal_shard.models.lora import LowRank, Target

# glibc keeps the freed copies of weights that lie between lasting objects, unless it is told.
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)


class Stored(NamedTuple):
    """A linear layer as the checkpoint has it."""

    name: str
    outputs: int
    inputs: int
    bias: bool = False
    transposed: bool = False  # [inputs, outputs], as in GPT-2
    stacked: tuple[int, int] | None = None  # one of how many, in [count, outputs, inputs]

    def read_weight(self, parts: Parts, outputs: range, inputs: range) -> Tensor:
        read, shape = parts.checkpoint.read, (self.outputs, self.inputs)
        if self.stacked:
            index, count = self.stacked
            return read(self.name, (count, *shape), range(index, index + 1), outputs, inputs)[0]
        if self.transposed:
            return read(f"{self.name}.weight", shape[::-1], inputs, outputs).T
        return read(f"{self.name}.weight", shape, outputs, inputs)

    def read_bias(self, parts: Parts, outputs: range) -> Tensor:
        if not self.bias:
            return torch.zeros(len(outputs))
        return parts.checkpoint.read(f"{self.name}.bias", (self.outputs,), outputs).float()


Piece = tuple[Stored, range]  # some of a layer's outputs


def scaled(span: range, factor: int, offset: int = 0) -> range:
    return range(span.start * factor + offset, span.stop * factor + offset)


class Linear:
    """Pieces of layers with one input, side by side in one product, and their adapters."""

    def __init__(self, parts: Parts, pieces: Sequence[Piece], inputs: range | None = None) -> None:
        backend = self._backend = parts.backend
        inputs = range(pieces[0][0].inputs) if inputs is None else inputs
        bias = None
        if any(layer.bias for layer, _ in pieces):
            bias = torch.cat([layer.read_bias(parts, span) for layer, span in pieces])
        self._matrix = backend.matrix(_read_weights(parts, pieces, inputs), bias)
        _trim_heap(0)
        targets = [(Target(x.name, x.outputs, x.inputs), span) for x, span in pieces]
        self._adapters = LowRank(backend, parts.adapters, targets, inputs)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        out = self._backend.linear(x, self._matrix)
        self._adapters.add_to(out, x, batch.adapters)
        return out


def _read_weights(parts: Parts, pieces: Sequence[Piece], inputs: range) -> Tensor:
    weights = [layer.read_weight(parts, span, inputs) for layer, span in pieces]
    return torch.cat(weights) if len(weights) > 1 else weights[0]


class RowSplit:
    """How ranks share a layer when each has only its `spans` of the inputs.

    Each multiplies its own inputs and the results are added. Where sums must stay whole, the
    inputs are gathered and each rank computes some of the outputs, which are gathered in turn.
    """

    def __init__(self, backend: Backend, spans: Sequence[range], outputs: int) -> None:
        self._backend = backend
        self._spans, self._shares = spans, backend.group.split(outputs)
        self._input_widths = [len(span) for span in spans]
        self._output_widths = [len(share) for share in self._shares]

    def load(self, parts: Parts, layer: Stored) -> Linear:
        rank = self._backend.group.rank
        if self._backend.whole_sums:
            return Linear(parts, [(layer, self._shares[rank])])
        layer = layer._replace(bias=layer.bias and rank == 0)
        return Linear(parts, [(layer, range(layer.outputs))], self._spans[rank])

    def before(self, x: Tensor) -> Tensor:
        return self._backend.gather(x, self._input_widths) if self._backend.whole_sums else x

    def after(self, y: Tensor) -> Tensor:
        backend = self._backend
        return (
            backend.gather(y, self._output_widths) if backend.whole_sums else backend.sum_ranks(y)
        )


class RowLinear:
    def __init__(self, parts: Parts, layer: Stored, spans: Sequence[range]) -> None:
        self._split = RowSplit(parts.backend, spans, layer.outputs)
        self._linear = self._split.load(parts, layer)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self._split.after(self._linear(self._split.before(x), batch))


class Vocabulary:
    """The embedding table and the output head, split by token. Tied ones are held once."""

    def __init__(self, parts: Parts, embedding: str, head: str = "lm_head") -> None:
        backend = self._backend = parts.backend
        shape = parts.config.vocab_size, parts.config.hidden_size
        spans = backend.group.split(shape[0])
        self._widths, mine = [len(span) for span in spans], spans[backend.group.rank]
        self._first_id = mine.start
        names = [f"{embedding}.weight", f"{head}.weight"]
        if parts.config.tie_word_embeddings:
            names = _tie(parts, names, shape)
        matrices = [backend.matrix(parts.checkpoint.read(x, shape, mine), None) for x in names]
        self._embedding, self._head = matrices[0], matrices[-1]

    def embed(self, ids: Tensor, scale: float = 1.0) -> Tensor:
        # One rank has each token and the rest add zeros, so the sum is exact.
        mine = self._backend.embed(ids, self._embedding, self._first_id, scale)
        return self._backend.sum_ranks(mine)

    def logits(self, hidden: Tensor) -> Tensor:
        mine = self._backend.linear(hidden, self._head)
        return self._backend.gather(mine, self._widths).float()


def _tie(parts: Parts, names: list[str], shape: tuple[int, int]) -> list[str]:
    """Either tensor may stand for both. Two that differ stay apart, as in transformers."""
    present = [name for name in names if name in parts.checkpoint] or names[:1]
    samples = [parts.checkpoint.read(name, shape, range(min(64, shape[0]))) for name in present]
    return present[:1] if torch.equal(samples[0].float(), samples[-1].float()) else present
