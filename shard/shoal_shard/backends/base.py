"""The interface between models and hardware.

Activations are [tokens, width] tensors of the back end's `dtype`, on its `device`. A row is
contiguous, but rows need not be adjacent, so a range of columns is as good as a whole tensor.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from shoal_shard.batch import Batch
from shoal_shard.config import ShardConfig
from shoal_shard.hardware import host
from shoal_shard.hardware.ranks import RankGroup


class Matrix(NamedTuple):
    """A linear layer or an embedding table. Only its back end knows the tensors' layout."""

    outputs: int
    inputs: int
    data: Tensor
    bias: Tensor | None


class KVCache(NamedTuple):
    """One layer's blocks. Only its back end knows the tensors' layout."""

    keys: Tensor
    values: Tensor


class Norm(NamedTuple):
    """Normalises each stretch of len(weight) columns: a whole row, or each head. In float32."""

    weight: Tensor
    bias: Tensor | None
    epsilon: float
    centered: bool  # LayerNorm subtracts the mean; RMSNorm does not


class Activation(IntEnum):
    SILU = 0
    GELU = 1
    GELU_TANH = 2
    RELU = 3


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """One rank's part of a layer. Its head h reads KV head (h + group_offset) // group_size."""

    heads: int
    kv_heads: int
    group_size: int
    group_offset: int
    head_size: int
    scale: float
    window: int | None = None  # a token sees this many positions, its own included
    soft_cap: float | None = None
    # [positions, rotated columns] float32: cosines, then sines. Column i of a head turns with
    # column i + rotated / 2; any columns after those stay as they are.
    rotary: Tensor | None = None


class Backend(ABC):
    name: str
    block_size: int
    # Whether ranks must never split a sum, so that results do not depend on their number.
    whole_sums = False

    def __init__(self, config: ShardConfig, group: RankGroup, dtype: torch.dtype) -> None:
        self.group = group
        self.dtype = dtype
        self.device = group.device
        self.threads = config.threads or max(1, host.cores() // group.host_ranks)

    @property
    def in_collective(self) -> bool:
        return self.group.waiting

    @abstractmethod
    def free_memory(self) -> int:
        """The bytes that the KV cache may take."""

    def compile(
        self, forward: Callable[[Batch], Tensor], largest: Batch
    ) -> Callable[[Batch], Tensor]:
        """A faster `forward`, which must compute through this interface and column slices alone.

        Every later batch is a prefix of the buffers of `largest`. A result lasts until the next.
        """
        return forward

    def check_kernels(self, rehearse: Callable[[], None]) -> None:  # noqa: B027
        """Before `compile`, on every rank: may try itself on made-up steps, and fall back."""

    def check_compiled(self, rehearse: Callable[[int], None]) -> None:  # noqa: B027
        """The same after `compile`, with a made-up step of any number of tokens."""

    # Layers

    @abstractmethod
    def matrix(self, weight: Tensor, bias: Tensor | None, *, exact: bool = False) -> Matrix:
        """Takes over an [outputs, inputs] weight. An `exact` one is never quantised."""

    @abstractmethod
    def embed(self, ids: Tensor, table: Matrix, first_id: int = 0, scale: float = 1.0) -> Tensor:
        """Row `id - first_id` of the table for each int32 id, or zeros where it has none."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix) -> Tensor: ...

    @abstractmethod
    def add(self, x: Tensor, y: Tensor) -> Tensor: ...

    @abstractmethod
    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        """norm(x + residual), and x + residual."""

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self.add_norm(x, None, norm)[0]

    @abstractmethod
    def activate(self, x: Tensor, kind: Activation, *, gated: bool) -> Tensor:
        """If gated, the activation of the left half times the right half."""

    # Attention

    @abstractmethod
    def block_bytes(self, spec: AttentionSpec) -> int: ...

    @abstractmethod
    def new_cache(self, spec: AttentionSpec, blocks: int) -> KVCache: ...

    @abstractmethod
    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch
    ) -> Tensor:
        """Rotates q and k, writes all of k and v to the cache, and then attends causally."""

    # Collectives

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Every rank's columns side by side; rank r has widths[r] of them."""
        return self.group.gather(x, widths)

    def sum_ranks(self, x: Tensor) -> Tensor:
        return self.group.sum(x)

    # Sampling, on [rows, vocabulary] float32 logits

    @abstractmethod
    def summarise(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's logsumexp, and its mean logit under its own softmax."""

    @abstractmethod
    def keep_best(self, logits: Tensor, keys: Tensor, limits: Tensor, *, by_mass: bool) -> None:
        """Sets to -inf all but the tokens with the highest keys, without sorting.

        A row keeps the fewest whose number (or probability, `by_mass`) reaches its float32 limit,
        and any that tie with the last. A limit of 0, or of everything, leaves the row alone.
        """

    @abstractmethod
    def choose(self, logits: Tensor, streams: Tensor) -> Tensor:
        """Each row's argmax after noise, or -1 if its best logit is not finite. See noise.py."""
