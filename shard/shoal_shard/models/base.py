"""What the runner needs of a model, and what a model is built from."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from shoal_shard.backends.base import AttentionSpec, Backend, KVCache
from shoal_shard.batch import Batch
from shoal_shard.config import StartupError
from shoal_shard.models.configs import count_positions
from shoal_shard.models.lora import Adapter
from shoal_shard.models.rotary import RotaryTables
from shoal_shard.models.weights.checkpoint import Checkpoint


class PagedAttention:
    """One layer's attention over the paged KV cache. Warm-up allocates the cache."""

    def __init__(self, backend: Backend, spec: AttentionSpec) -> None:
        self.backend = backend
        self.spec = spec
        self.cache: KVCache | None = None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        assert self.cache is not None, "warm-up allocates the cache"
        return self.backend.attend(q, k, v, self.spec, self.cache, batch)


@dataclass
class Parts:
    """Everything that a layer needs to load itself.

    Each attention layer appends itself to `attentions`, so that the model can allocate its cache.
    """

    config: Any  # transformers' config for the architecture
    checkpoint: Checkpoint
    backend: Backend
    rotary: RotaryTables
    adapters: Sequence[Adapter]
    attentions: list[PagedAttention] = field(default_factory=list)


class Model(ABC):
    # Whether keys and values live in the shared blocks, and not in a cache per sequence.
    paged = True
    # Whether `forward` makes the same back-end calls for every batch and uses no torch operation of
    # its own, so that it can be recorded once and replayed.
    static = True

    def __init__(self, parts: Parts) -> None:
        if not self.static and not parts.backend.has_eager_pass:
            raise StartupError(
                f"the {parts.backend.name} back end cannot run {parts.config.model_type}, whose "
                "forward pass changes with the tokens, as in any mixture of experts: "
                "use another --backend"
            )
        self.backend = parts.backend
        self.vocab_size: int = parts.config.vocab_size
        self.max_positions = count_positions(parts.config)
        self._attentions = parts.attentions
        self._rotary = parts.rotary

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """The hidden states after the final norm: [tokens, hidden size]."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocabulary] float32. Every rank gets the whole vocabulary."""

    @property
    def block_bytes(self) -> int:
        """The memory that one block of the KV cache takes on this rank, over all layers."""
        return sum(self.backend.block_bytes(layer.spec) for layer in self._attentions)

    def allocate_cache(self, blocks: int) -> None:
        for layer in self._attentions:
            layer.cache = self.backend.new_cache(layer.spec, blocks)

    def limit_length(self, tokens: int) -> None:
        """Tells the model the longest sequence that it will see. Called before the first step."""
        self._rotary.limit_length(tokens)

    def release(self, rows: Iterable[int]) -> None:  # noqa: B027
        """Frees any state that the model keeps for these rows, whose sequences have ended."""
