"""Linear layers under tensor parallelism. A rank reads only its slice of each weight.

As in Megatron-LM, a block is a column-parallel `Linear` that computes some of the outputs, then an
operation on those columns alone, and then a row-parallel `RowLinear` that gives every rank the
whole result.

The row-parallel layer normally ends with an all-reduce, whose rounding depends on the number of
ranks. A back end that sets `avoids_all_reduce` gets all-gathers in its place. Each output is then
summed by a single rank, in the same order for any number of ranks.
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

# Loading frees temporary copies of weights, which glibc returns to the system only on request.
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)
# Tied tensors are compared this many elements at a time, to bound the memory that it takes.
_COMPARED_ELEMENTS = 1 << 21


class Stored(NamedTuple):
    """The name and shape of a linear layer in the checkpoint."""

    name: str
    outputs: int
    inputs: int
    bias: bool = False
    transposed: bool = False  # [inputs, outputs], as in GPT-2
    stacked: tuple[int, int] | None = None  # (index, count) in a [count, outputs, inputs] tensor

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


Piece = tuple[Stored, range]  # a layer, and a range of its outputs


def scaled(span: range, factor: int, offset: int = 0) -> range:
    return range(span.start * factor + offset, span.stop * factor + offset)


class Linear:
    """A column-parallel layer, with its LoRA adapters.

    It fuses slices of layers that share an input, such as q, k and v, into one matrix product.
    """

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
    """The communication around a row-parallel layer, where rank r has inputs `spans[r]`.

    Normally each rank multiplies its own inputs, and an all-reduce adds the partial results. With
    `avoids_all_reduce`, the inputs are all-gathered, each rank computes some of the outputs from
    whole rows, and those are all-gathered in turn.
    """

    def __init__(self, backend: Backend, spans: Sequence[range], outputs: int) -> None:
        self._backend = backend
        self._spans, self._shares = spans, backend.group.split(outputs)
        self._input_widths = [len(span) for span in spans]
        self._output_widths = [len(share) for share in self._shares]

    def load(self, parts: Parts, layer: Stored) -> Linear:
        rank = self._backend.group.rank
        if self._backend.avoids_all_reduce:
            return Linear(parts, [(layer, self._shares[rank])])
        layer = layer._replace(bias=layer.bias and rank == 0)
        return Linear(parts, [(layer, range(layer.outputs))], self._spans[rank])

    def before(self, x: Tensor) -> Tensor:
        return self._backend.gather(x, self._input_widths) if self._backend.avoids_all_reduce else x

    def after(self, y: Tensor) -> Tensor:
        backend = self._backend
        return (
            backend.gather(y, self._output_widths)
            if backend.avoids_all_reduce
            else backend.sum_ranks(y)
        )


class RowLinear:
    """A row-parallel layer: it takes this rank's slice of the inputs, and returns every output."""

    def __init__(self, parts: Parts, layer: Stored, spans: Sequence[range]) -> None:
        self._split = RowSplit(parts.backend, spans, layer.outputs)
        self._linear = self._split.load(parts, layer)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self._split.after(self._linear(self._split.before(x), batch))


class Vocabulary:
    """The embedding table and the output head, each split among the ranks by token id.

    Tied weights are held only once.
    """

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
    """The tensors to load for tied embeddings: whichever of the two the checkpoint has.

    If it has both and they differ, they are left untied, as in transformers.
    """
    present = [name for name in names if name in parts.checkpoint] or names[:1]
    if len(present) == 1:
        return present
    # Every rank compares all the rows, and not just its own, so that they all decide alike.
    rows, width = shape
    step = max(1, _COMPARED_ELEMENTS // width)
    for start in range(0, rows, step):
        span = range(start, min(start + step, rows))
        if not torch.equal(*(parts.checkpoint.read(name, shape, span).float() for name in present)):
            return present
    return present[:1]
