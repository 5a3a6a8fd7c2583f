"""The interface between models and the kernels that compute them.

Activations are [tokens, width] tensors of the back end's `dtype`, on its `device`. Each row is
contiguous, but the row stride may exceed the width, so a column slice can be passed without a copy.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from shoal_shard.batch import Batch
from shoal_shard.config import ShardConfig
from shoal_shard.hardware import host
from shoal_shard.hardware.ranks import RankGroup

Forward = Callable[[Batch], Tensor]


class RunSyntheticStep(Protocol):
    """Runs a warm-up step of up to `tokens` tokens, spread over up to `max_rows` sequences."""

    def __call__(self, tokens: int, max_rows: int | None = None) -> None: ...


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
    """The parameters of an RMSNorm or a LayerNorm, which is computed in float32.

    Each run of len(weight) columns is normalised separately: a whole row, or one head for QK-norm.
    """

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
    """One rank's part of an attention layer.

    In grouped-query attention, `group_size` query heads share a KV head. A rank's heads may start
    in the middle of a group, so its query head h reads KV head (h + group_offset) // group_size.
    """

    heads: int
    kv_heads: int
    group_size: int
    group_offset: int
    head_size: int
    scale: float
    window: int | None = None  # sliding window: the positions a token sees, its own included
    soft_cap: float | None = None  # logit soft-capping: scores become cap * tanh(score / cap)
    # The RoPE table, [positions, rotated columns] float32: cosines, then sines. Column i of a head
    # is paired with column i + rotated / 2. Any columns beyond the rotated ones are unchanged.
    rotary: Tensor | None = None


class Backend(ABC):
    name: str
    block_size: int
    # Whether row-parallel layers use all-gather in place of all-reduce. No sum is then split
    # between ranks, so results are bit-identical for any number of them. See models/linear.py.
    avoids_all_reduce = False
    # Whether an operation computes when it is called. If not, a model runs only through `compile`,
    # which is slow and is for one size of KV cache, so warm-up calls it once.
    has_eager_pass = True

    def __init__(self, config: ShardConfig, group: RankGroup, dtype: torch.dtype) -> None:
        self.group = group
        self.dtype = dtype
        self.hardware = group.hardware
        self.device = group.device
        self.threads = config.threads or max(1, host.cores() // group.host_ranks)

    @property
    def in_collective(self) -> bool:
        """Whether this rank is waiting for the others, and so is not the one that is stuck."""
        return self.group.waiting

    def prepare(self, forward: Forward, logits: Callable[[Tensor], Tensor]) -> None:  # noqa: B027
        """Lets a back end trace the model, and put its weights in their final place.

        Warm-up calls this first, with a KV cache allocated and before it measures free memory.
        """

    def compile(self, forward: Forward, largest: Batch) -> Forward:
        """A faster equivalent of `forward`, or `forward` itself if this back end has none.

        `forward` should compute only through this interface and column slices, and make the same
        calls for every batch. The tensors of every later batch are prefixes of those of `largest`.
        A result is valid only until the next call. Its caller may only select rows of it and give
        them to the model's `logits`, so a back end may return stand-ins for the hidden states.
        """
        return forward

    def check_kernels(self, run_steps: Callable[[], None]) -> None:  # noqa: B027
        """Lets a back end test its kernels on synthetic steps, and fall back if one is wrong.

        Warm-up calls this on every rank, before `compile`.
        """

    def check_compiled(self, run_step: RunSyntheticStep) -> None:  # noqa: B027
        """Lets a back end compare replays with the eager pass, and fall back if they differ.

        Warm-up calls this on every rank, after each `compile`.
        """

    # Layers

    @abstractmethod
    def matrix(self, weight: Tensor, bias: Tensor | None, *, exact: bool = False) -> Matrix:
        """Converts an [outputs, inputs] weight to this back end's layout.

        An `exact` one is never quantised.
        """

    @abstractmethod
    def embed(self, ids: Tensor, table: Matrix, first_id: int = 0, scale: float = 1.0) -> Tensor:
        """Row `id - first_id` of the table, times `scale`, for each int32 id.

        An id outside the table belongs to another rank, and gives zeros.
        """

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
        """The activation of x. If `gated`, as in SwiGLU, that of its left half times its right."""

    # Attention

    @abstractmethod
    def block_bytes(self, spec: AttentionSpec) -> int: ...

    @abstractmethod
    def new_cache(self, spec: AttentionSpec, blocks: int) -> KVCache: ...

    @abstractmethod
    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch
    ) -> Tensor:
        """Applies RoPE to q and k, writes k and v to the cache, and computes causal attention."""

    # Collectives

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """All-gather: every rank's columns side by side. Rank r has widths[r] of them."""
        return self.group.gather(x, widths)

    def sum_ranks(self, x: Tensor) -> Tensor:
        """All-reduce: the sum of every rank's x."""
        return self.group.sum(x)

    # Sampling, on [rows, vocabulary] float32 logits

    @abstractmethod
    def summarise(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's logsumexp, and its expected logit: sum(softmax(logits) * logits)."""

    @abstractmethod
    def keep_best(self, logits: Tensor, keys: Tensor, limits: Tensor, *, by_mass: bool) -> None:
        """Sets to -inf the logits of all but the tokens with the highest keys, without sorting.

        With the logits as keys this is top-k, or top-p if `by_mass`. A row keeps the fewest tokens
        whose number (or total probability, if `by_mass`) reaches its float32 limit, and any that
        tie with the last. A limit of 0, or one that covers every token, leaves the row unchanged.
        """

    @abstractmethod
    def choose(self, logits: Tensor, streams: Tensor) -> Tensor:
        """Each row's argmax after Gumbel noise, or -1 if its highest logit is not finite.

        `streams` is [rows, 3], from noise.stream.
        """
