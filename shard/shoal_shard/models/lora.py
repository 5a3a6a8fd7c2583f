"""PEFT's LoRA adapters, kept unmerged so that requests with different ones can share a batch.

An adapter is either applied in full or refused. Each of its options must be known here, and each of
its tensors must be claimed by a layer.
"""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal_shard.backends.base import Backend, Matrix
from shoal_shard.config import StartupError
from shoal_shard.models.configs import read_json
from shoal_shard.models.weights.checkpoint import Checkpoint, bare

_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# Options that may have any value: Shoal implements them, the tensors' names already reflect them,
# or they matter only in training.
_ANY_VALUE = {
    "r",
    "lora_alpha",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "fan_in_fan_out",
    "ensure_weight_tying",
    "lora_dropout",
    "inference_mode",
    "eva_config",
    "base_model_name_or_path",
    "revision",
    "auto_mapping",
    "peft_version",
    "runtime_config",
    "megatron_core",
    "qalora_group_size",
}
# Every other option must be off or have one of these values. The initialisations that are left
# out, such as PiSSA, change the base weights too.
_SOME_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
_IMAGE_MODULES = ("vision_tower.", "multi_modal_projector.")  # text never passes through them


class Target(NamedTuple):
    """A linear layer, by its name in transformers."""

    name: str
    outputs: int
    inputs: int


class Adapter:
    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.config_path = folder / "adapter_config.json"
        self._options = read_json(self.config_path)
        for option, value in sorted(self._options.items(), key=lambda x: x[0] != "peft_type"):
            if value and option not in _ANY_VALUE and value not in _SOME_VALUES.get(option, ()):
                raise StartupError(
                    f"adapter {name} sets {option} to {value} in {self.config_path}, which Shoal "
                    "does not implement: merge it into the model and serve that"
                )
        self.checkpoint = Checkpoint(folder, _FILES)
        names = {bare(info.name): info.name for info in self.checkpoint}
        self._names = {k: v for k, v in names.items() if not k.startswith(_IMAGE_MODULES)}
        if not self._names:
            raise StartupError(f"adapter {name} has no tensors in {self.checkpoint.path}")
        self._unclaimed = set(self._names)

    def claim(self, target: Target, outputs: range, inputs: range) -> tuple[Tensor, Tensor] | None:
        """This rank's slices of the layer's A [rank, inputs] and scaled B [outputs, rank].

        Marks them as used. Returns None if the adapter leaves this layer alone.
        """
        a, b = (bare(f"{target.name}.lora_{half}.weight") for half in "AB")
        spelt = self._names.get(a) or self._names.get(b)
        if spelt is None:
            return None
        self._unclaimed -= {a, b}
        module = spelt.removeprefix("base_model.model.").rsplit(".", 2)[0]
        rank = self._number("r", "rank_pattern", module)
        alpha = self._number("lora_alpha", "alpha_pattern", module)
        scale = alpha / (math.sqrt(rank) if self._options.get("use_rslora") else rank)
        return (
            self.checkpoint.read(a, (rank, target.inputs))[:, inputs.start : inputs.stop].float(),
            self.checkpoint.read(b, (target.outputs, rank), outputs).float() * scale,
        )

    def require_all_claimed(self) -> None:
        if self._unclaimed:
            raise StartupError(
                f"adapter {self.name} has {self._names[min(self._unclaimed)]} in "
                f"{self.checkpoint.path}, which fits no attention or dense MLP layer of this "
                "model: check its base model, or merge it into that"
            )

    def _number(self, option: str, patterns: str, module: str) -> Any:
        """A module's `r` or `lora_alpha`: from the first pattern that matches, or the default."""
        overrides = (self._options.get(patterns) or {}).items()
        matches = (value for key, value in overrides if re.fullmatch(rf"(.*\.)?({key})", module))
        value = next(matches, self._options.get(option, 8))  # PEFT's default for both
        if not isinstance(value, int | float) or (option == "r" and value < 1):
            raise StartupError(f"{option} is {value!r} in {self.config_path}: not a valid number")
        return value


class LowRank:
    """The LoRA updates for a fused layer, whose outputs are slices of several stored layers.

    An adapter's A matrices are concatenated and its B matrices made block-diagonal, so it costs two
    matrix products however many layers are fused.
    """

    def __init__(
        self,
        backend: Backend,
        adapters: Sequence[Adapter],
        pieces: Sequence[tuple[Target, range]],
        inputs: range,
    ) -> None:
        self._backend = backend
        self._matrices: dict[str, tuple[Matrix, Matrix]] = {}
        for adapter in adapters:
            if pair := _combine(adapter, pieces, inputs):
                a, b = (backend.matrix(half, None, exact=True) for half in pair)
                self._matrices[adapter.name] = a, b

    def __bool__(self) -> bool:
        return bool(self._matrices)

    def add_to(self, out: Tensor, x: Tensor, tokens: Mapping[str, Tensor]) -> None:
        """Adds the updates to `out`. `tokens` maps each adapter to the rows that use it."""
        linear = self._backend.linear
        for name, rows in tokens.items():
            if name in self._matrices:
                a, b = self._matrices[name]
                out.index_add_(0, rows, linear(linear(x.index_select(0, rows), a), b))


def _combine(
    adapter: Adapter, pieces: Sequence[tuple[Target, range]], inputs: range
) -> tuple[Tensor, Tensor] | None:
    claims = [(target, adapter.claim(target, span, inputs)) for target, span in pieces]
    # Slices of the same stored layer share one A matrix.
    downs = {target: pair[0] for target, pair in claims if pair}
    if not downs:
        return None
    ups = [
        torch.cat(
            [
                pair[1] if pair and owner == target else torch.zeros(len(span), len(down))
                for owner, down in downs.items()
            ],
            dim=1,
        )
        for (target, pair), (_, span) in zip(claims, pieces, strict=True)
    ]
    return torch.cat(list(downs.values())), torch.cat(ups)
