"""The interface between models and the kernels that compute them.

Activations are [tokens, width] tensors of the back end's `dtype`, on its `device`. Each row is
contiguous, but the row stride may exceed the width, so a column slice can be passed without a copy.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import torch
from torch import Tensor

from shoal_common.errors import StartupError
from shoal_shard.backends.drafting import ChainBuffers, CompiledDrafter, Drafter
from shoal_shard.backends.specs import (
    Activation,
    AdapterTable,
    AttentionSpec,
    ConvolutionSpec,
    DeltaRuleSpec,
    Drawn,
    ExpertsSpec,
    KVCache,
    LatentQueries,
    Matrix,
    Norm,
    PlainSampling,
    Routes,
    RoutingSpec,
    StateSpaceSpec,
)
from shoal_shard.batch import Batch
from shoal_shard.config import BACKENDS, ShardConfig
from shoal_shard.hardware import host
from shoal_shard.hardware.ranks import RankGroup
from shoal_shard.quantised import Scheme
from shoal_shard.weight import Weight

Forward = Callable[[Batch], Tensor]
# Given a variant's index, hidden states and the indices of some rows: its result for those rows.
CompiledSampling = Callable[[int, Tensor, Tensor], Tensor]


class RunSyntheticStep(Protocol):
    """Runs a warm-up step of up to `tokens` tokens, spread over up to `max_rows` sequences."""

    def __call__(self, tokens: int, max_rows: int | None = None) -> None: ...


class MultiStepDecode(Protocol):
    """Goes on from a step that decoded one sequence and sampled `token`, within the same block.

    For each of the `streams` from noise.stream, it runs a step and yields what that drew, with the
    `top_n` likeliest tokens. It ends early if no token can be chosen.
    """

    def __call__(
        self, token: int, options: PlainSampling, top_n: int, streams: Iterable[Sequence[int]]
    ) -> Iterator[Drawn]: ...


class Backend(ABC):
    name: str
    block_size: int
    # Whether warm-up runs a step of the most tokens, to show that it fits in memory.
    tries_largest_step = True
    # Matrix products are fastest if ranks divide their widths in multiples of this.
    split_unit = 1
    # Whether quantised weights stay so in memory. If not, they are dequantised as they load.
    keeps_quantised = False
    # What the inputs of products are rounded to, on a back end that takes --arithmetic.
    arithmetic: torch.dtype | None = None

    def __init__(self, config: ShardConfig, group: RankGroup, dtype: torch.dtype) -> None:
        self.capabilities = BACKENDS[self.name].capabilities
        self.group = group
        self.dtype = dtype
        self.quantize = config.quantize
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

    def compile_multi_step(self, logits_of: Forward, one_token: Batch) -> MultiStepDecode | None:
        """None if this back end has no faster way to run a multi-step decode. It follows `compile`.

        `one_token` has the tensors of any step of one token.
        """
        return None

    def compile_pass(self, forward: Forward, largest: Batch) -> Forward:
        """As `compile`, which it follows and leaves in force, for a further pass of a step."""
        return forward

    def compile_drafter(self, drafter: Drafter, buffers: ChainBuffers) -> CompiledDrafter:
        """As `compile`, which it follows and leaves in force, for the passes of a drafter."""
        return CompiledDrafter(drafter.logits_of)

    def compile_sampling(
        self, variants: Sequence[Callable[[Tensor], Tensor]], max_rows: int
    ) -> CompiledSampling | None:
        """None if this back end cannot replay the output head and sampling. It follows `compile`.

        Each variant turns rows of hidden states into as many rows of integers. It may be given
        further rows, of anything. A result is valid only until the next call.
        """
        return None

    @property
    def can_self_draft(self) -> bool:
        """Whether another thread may call `matrix` and `prepare_self_draft` during steps."""
        return False

    def prepare_self_draft(self, matrices: Iterable[Matrix]) -> None:  # noqa: B027
        """Does ahead of time the slow part of `compile_drafter`, for a pass over these matrices."""

    def check_kernels(self, run_steps: Callable[[], None]) -> None:  # noqa: B027
        """Lets a back end test its kernels on synthetic steps, and fall back if one is wrong.

        Warm-up calls this on every rank, before `compile`.
        """

    def check_compiled(self, run_step: RunSyntheticStep) -> bool:
        """Lets a back end compare replays with the eager pass. False if they must be discarded.

        Warm-up calls this on every rank, after each `compile`.
        """
        return True

    def keeping_matrices(self, key: object) -> AbstractContextManager[None]:
        """Lets a back end read the matrices that are made inside from an earlier start's copy.

        `key` is for JSON, and must decide every matrix and their order. None keeps nothing.
        """
        return nullcontext()

    def save_matrices(self) -> None:  # noqa: B027
        """Starts to write the copy, if one is needed. It would disturb warm-up's timings."""

    # Layers

    @abstractmethod
    def matrix(self, weight: Tensor | Weight, bias: Tensor | None) -> Matrix:
        """Converts an [outputs, inputs] weight to this back end's layout."""

    def small_table(self, rows: Tensor) -> Matrix:
        """As `matrix`, for a table that only `embed` reads, and whose size does not matter."""
        return self.matrix(rows, None)

    def bytes_per_float(self, stored: torch.dtype) -> float:
        """The memory that `matrix` takes for each weight of this type."""
        return self.dtype.itemsize

    def bytes_per_code(self, scheme: Scheme) -> float:
        """The same for a quantised weight, with its share of the scales."""
        return scheme.bytes_per_weight if self.keeps_quantised else self.dtype.itemsize

    def matrix_bytes(self, weight: Weight) -> float:
        """The memory that `matrix` would take, found without reading the weight."""

        def each(format: torch.dtype | Scheme) -> float:
            if isinstance(format, Scheme):
                return self.bytes_per_code(format)
            return self.bytes_per_float(format)

        return sum(len(x.rows) * each(x.format) for x in weight.segments) * weight.inputs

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

    def gate(self, x: Tensor, gate: Tensor, kind: Activation) -> Tensor:
        """x times the activation of `gate`, which has as many columns as x, or one."""
        raise self._lacks("gates")

    def scale(self, x: Tensor, factor: float) -> Tensor:
        raise self._lacks("scaled residuals")

    def scale_logits(self, logits: Tensor, factor: float) -> Tensor:
        """It may work in place."""
        return logits.mul_(factor)

    def copy(self, x: Tensor, out: Tensor) -> None:
        """`out` may outlive the pass, and so carry a result to another."""
        out.copy_(x)

    def concatenate(self, pieces: Sequence[Tensor]) -> Tensor:
        """The pieces side by side."""
        return torch.cat(tuple(pieces), dim=1)

    def pick(self, x: Tensor, columns: Tensor) -> Tensor:
        """These int32 columns of x, in this order."""
        return x.index_select(1, columns)

    def keep_wanted(self, batch: Batch, *activations: Tensor) -> tuple[Batch, Sequence[Tensor]]:
        """Drops the tokens whose final hidden states nobody uses, from the batch and from these.

        A model calls it once, after the last block that writes a cache, with every activation that
        it reads later. Its `forward` then returns only the rows that are left.
        """
        if (wanted := batch.wanted) is None:
            return batch, activations
        return batch.of_wanted(wanted), [x[wanted.indices] for x in activations]

    # Mixtures of experts

    def stack(self, weights: Sequence[Weight], biases: Tensor | None) -> Matrix:
        """Converts one weight for each expert, all of one shape. `biases` is [experts, outputs]."""
        raise self._lacks("mixtures of experts")

    def route(self, logits: Tensor, spec: RoutingSpec) -> Routes:
        """From a router's [tokens, experts] logits. Every rank gets the same result."""
        raise self._lacks("mixtures of experts")

    def experts(self, x: Tensor, routes: Routes, spec: ExpertsSpec) -> Tensor:
        """The weighted sum of the outputs of each token's experts, in the order of its choices."""
        raise self._lacks("mixtures of experts")

    # LoRA

    def low_rank(self, x: Tensor, out: Tensor, table: AdapterTable, batch: Batch) -> None:
        """Adds to each row of `out` the update that its token's adapter computes from x."""
        raise self._lacks("LoRA adapters")

    # Recurrent layers. `states` is [slots, *spec.state_shape] float32; see batch.StateSlots.

    def new_states(self, shape: Sequence[int], slots: int) -> Tensor:
        """No slot is read before it is written, so on a CPU unused ones take no memory."""
        return torch.empty(slots, *shape, device=self.device)

    def convolve(self, x: Tensor, spec: ConvolutionSpec, states: Tensor, batch: Batch) -> Tensor:
        raise self._lacks("recurrent layers")

    def delta_rule(
        self, qkv: Tensor, gates: Tensor, spec: DeltaRuleSpec, states: Tensor, batch: Batch
    ) -> Tensor:
        """`qkv` has the queries, keys and values side by side. The result has the values' shape.

        `gates` is [tokens, 2 * heads]: each head's write strength before its sigmoid, and then each
        head's decay before its softplus.
        """
        raise self._lacks("recurrent layers")

    def state_space(
        self, qkv: Tensor, steps: Tensor, spec: StateSpaceSpec, states: Tensor, batch: Batch
    ) -> Tensor:
        """As `delta_rule`. `steps` is [tokens, heads]: the time steps before their softplus."""
        raise self._lacks("recurrent layers")

    def _lacks(self, feature: str) -> StartupError:
        return StartupError(f"the {self.name} back end cannot run {feature}: use another --backend")

    # Attention

    @abstractmethod
    def block_bytes(self, spec: AttentionSpec) -> int: ...

    @abstractmethod
    def new_cache(self, spec: AttentionSpec, blocks: int) -> KVCache: ...

    @abstractmethod
    def cache_by_head(self, cache: KVCache) -> list[Tensor]:
        """Views of all that the cache holds, each [blocks, KV heads, ...]."""

    @abstractmethod
    def write_cache(
        self, k: Tensor, v: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch
    ) -> None:
        """Applies RoPE to k, and writes k and v to the cache."""

    @abstractmethod
    def attend_cached(self, q: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch) -> Tensor:
        """Applies RoPE to q, and computes attention over the keys and values in the cache."""

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch
    ) -> Tensor:
        self.write_cache(k, v, spec, cache, batch)
        return self.attend_cached(q, spec, cache, batch)

    def attend_whole(
        self, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, batch: Batch
    ) -> Tensor:
        """An encoder's attention: each token attends to its whole entry, and nothing is cached.

        It applies the spec's scale, RoPE and position bias, and its window on both sides.
        """
        raise self._lacks("encoders")

    # Latent attention. Its cache is made and written as any other is.

    def stack_heads(self, weights: Sequence[Weight]) -> Matrix:
        """Converts one weight for each head, all of one shape."""
        raise self._lacks("latent attention")

    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        """Multiplies each head's columns of x by its own weight, and puts those side by side."""
        raise self._lacks("latent attention")

    def attend_latent(
        self,
        q: LatentQueries,
        k: Tensor,
        v: Tensor,
        spec: AttentionSpec,
        cache: KVCache,
        batch: Batch,
    ) -> Tensor:
        """As `attend`, with the score q.rotary . k + q.latent . v."""
        raise self._lacks("latent attention")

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
    def keep_allowed(self, logits: Tensor, masks: Tensor) -> None:
        """Sets to -inf the logit of each token whose bit is 0, or is past the end of the mask.

        `masks` is [rows, words] int32 and contiguous. Token 0 is the first word's lowest bit.
        """

    @abstractmethod
    def likeliest(self, logits: Tensor, count: int) -> Tensor:
        """The int64 ids of each row's `count` highest logits, or of all if there are fewer.

        The highest is first, and among equals, the lowest id.
        """

    @abstractmethod
    def choose(self, logits: Tensor, streams: Tensor) -> Tensor:
        """Each row's argmax after Gumbel noise, or -1 if its highest logit is not finite.

        `streams` is [rows, 3], from noise.stream.
        """
