"""What a back end's operations take beside activations: weights, caches and layers' settings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor


class Matrix(NamedTuple):
    """A linear layer, an embedding table, or one layer of every expert.

    Only its back end knows the layout of `data` and `bias`.
    """

    outputs: int
    inputs: int
    data: Any
    bias: Tensor | None


class KVCache(NamedTuple):
    """One layer's blocks. Only its back end knows the tensors' layout."""

    keys: Tensor
    values: Tensor
    scales: Tensor | None = None  # for 8-bit keys and values


class Norm(NamedTuple):
    """The parameters of an RMSNorm or a LayerNorm, which is computed in float32.

    Each run of `size` columns is normalised separately: a whole row, or one head for QK-norm.
    """

    weight: Tensor  # [size], or [runs, size] if each run has its own
    bias: Tensor | None
    epsilon: float
    centered: bool  # LayerNorm subtracts the mean; RMSNorm does not


class Activation(IntEnum):
    SILU = 0
    GELU = 1
    GELU_TANH = 2
    RELU = 3
    SIGMOID = 4
    IDENTITY = 5
    RELU_SQUARED = 6


class AttentionMask(Enum):
    """Which positions a token attends to. `Batch.reach` has the last, if it may be a later one."""

    CAUSAL = auto()
    IMAGE_SPANS = auto()  # causal, but the tokens of one image all attend to each other
    BIDIRECTIONAL = auto()
    BLOCK = auto()  # to the end of its entry, which has at most MAX_BLOCK_TOKENS tokens


MAX_BLOCK_TOKENS = 32


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """One rank's part of an attention layer.

    In grouped-query attention, `group_size` query heads share a KV head. A rank's heads may start
    in the middle of a group, so its query head h reads KV head (h + group_offset) // group_size.

    In *latent attention* every rank has the one KV head. Its value is a latent vector, which is
    also a further part of its key. So `head_size` is only that of the key's other, rotary part.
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
    # [heads] float32. An attention sink is a further score in each softmax, whose value is zero.
    sinks: Tensor | None = None
    query_scales: Tensor | None = None  # [positions] float32: a factor for the queries at each
    # For `attend_whole`. [heads, distances] float32, added to scores. Its middle column is for a
    # token's own key, and the others are for all the earlier and later keys, in their order.
    position_bias: Tensor | None = None
    mask: AttentionMask = AttentionMask.CAUSAL
    cache_group: int = 0  # its place in Batch.groups
    latent_size: int = 0  # for latent attention, which is causal and has no window

    @property
    def value_size(self) -> int:
        return self.latent_size or self.head_size


class LatentQueries(NamedTuple):
    rotary: Tensor  # [tokens, heads * head size], before RoPE
    latent: Tensor  # [tokens, heads * latent size]


class ConvolutionSpec(NamedTuple):
    """A causal convolution of each column over the last few tokens. Tensors are float32."""

    weight: Tensor  # [taps, columns]. The last tap multiplies the current token.
    bias: Tensor | None
    activation: Activation

    @property
    def state_shape(self) -> tuple[int, ...]:
        """A sequence's state is its latest inputs, oldest first."""
        return len(self.weight) - 1, self.weight.shape[1]


@dataclass(frozen=True, kw_only=True)
class MatrixStateSpec:
    """One rank's part of a recurrence whose state is a matrix for each head.

    Value head h uses query and key head (h + group_offset) // group_size.
    """

    heads: int  # of values
    key_heads: int
    group_size: int
    group_offset: int
    key_size: int
    value_size: int
    # [heads] float32. At each token a state is multiplied by exp(rate * softplus(decay + bias)).
    decay_rates: Tensor
    decay_biases: Tensor

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.heads, self.key_size, self.value_size


@dataclass(frozen=True, kw_only=True)
class DeltaRuleSpec(MatrixStateSpec):
    """A gated delta rule (Gated DeltaNet)."""


@dataclass(frozen=True, kw_only=True)
class StateSpaceSpec(MatrixStateSpec):
    """Mamba-2's selective state space model.

    A token's *time step* is the softplus above, held within the two limits. The state decays, and
    then gains key * value * step. The output is query @ state + skip * value.
    """

    skips: Tensor  # [heads] float32
    min_step: float = 0.0
    max_step: float = math.inf


class Clamp(NamedTuple):
    """gpt-oss's SwiGLU: g * sigmoid(alpha * g) * (u + 1), with g <= limit and |u| <= limit."""

    alpha: float
    limit: float


@dataclass(frozen=True, kw_only=True)
class RoutingSpec:
    """How a token's router logits choose its experts, and weight them.

    An expert's *score* is its part of the softmax of all logits, or the sigmoid of its own. Those
    with the highest score plus bias are chosen, and a tie goes to the earlier. Their routing
    weights are their scores, without the biases.
    """

    chosen: int  # the experts that each token uses
    renormalise: bool  # whether the routing weights are divided by their sum
    sigmoid: bool = False
    biases: Tensor | None = None  # [experts] float32
    # The experts form equal, consecutive groups, and a token uses only its best `chosen_groups`.
    # A group is ranked by the sum of its `group_leaders` highest biased scores.
    groups: int = 1
    chosen_groups: int = 1
    group_leaders: int = 2
    epsilon: float = 1e-20  # added to the sum that renormalises sigmoids
    scale: float = 1.0  # then a factor for every routing weight
    expert_scales: Tensor | None = None  # [experts] float32: and one for each expert's


class Routes(NamedTuple):
    """Each token's choices, from the best down."""

    experts: Tensor  # [tokens, chosen] int32
    weights: Tensor  # [tokens, chosen] float32

    def of(self, tokens: Tensor | slice) -> "Routes":
        return Routes(self.experts[tokens], self.weights[tokens])


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """One rank's part of a mixture of experts: a slice of every expert."""

    up: Matrix  # from `stack`: this rank's slice of each gate, if any, then that of its up
    down: Matrix  # from `stack`
    count: int  # of experts
    activation: Activation | Clamp
    gated: bool = True
    # If set, `down` takes the inner columns of all ranks, and rank r has inner_widths[r] of them.
    inner_widths: Sequence[int] | None = None


class AdapterTable(NamedTuple):
    """A linear layer's LoRA matrices, for every adapter slot.

    The layer may fuse several *targets*, such as q, k and v, which each have their own A matrix.
    """

    downs: Tensor  # [slots, targets, max rank, inputs]: the A matrices
    ups: Tensor  # [slots, max rank, outputs]: the B matrices, scaled and transposed
    ranks: Tensor  # [slots, targets] int32; the matrices are zero beyond a rank
    owners: Tensor  # [outputs] int32: the target that each output belongs to


class Drawn(NamedTuple):
    token: int
    logprob: float
    top_ids: np.ndarray
    top_logprobs: np.ndarray


class PlainSampling(NamedTuple):
    """The options of a sequence whose only logits processors are these three."""

    temperature: float
    top_k: float
    top_p: float
    processed_logprobs: bool
