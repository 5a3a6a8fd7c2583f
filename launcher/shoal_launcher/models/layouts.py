"""Which files make up a model or an adapter, and helpers to select and read them."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from shoal_launcher.errors import LaunchError


@dataclass(frozen=True)
class RepositoryLayout:
    """The files that Shoal reads from one kind of repository: a model or an adapter."""

    kind: str  # what error messages call it
    config: str  # the name of the JSON config, which must exist
    extras: Sequence[str]  # glob patterns of optional files
    # Names of weight files, best first. Only the first that exists is used; if that is an index, so
    # are the files that it lists.
    weights: Sequence[str]


@dataclass(frozen=True)
class Snapshot:
    """The local folder of a model or adapter, with its commit and task if it is from the Hub."""

    path: Path
    sha: str | None = None
    pipeline_tag: str | None = None


_TOKENIZER = (
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)
MODEL = RepositoryLayout(
    kind="model",
    config="config.json",
    extras=("generation_config.json", *_TOKENIZER),
    weights=(
        "model.safetensors",
        "model.safetensors.index.json",
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
    ),
)
ADAPTER = RepositoryLayout(
    kind="adapter",
    config="adapter_config.json",
    extras=(),
    weights=("adapter_model.safetensors", "adapter_model.bin"),
)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise LaunchError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise LaunchError(f"cannot read {path}: it must hold a JSON object")
    return content


def matching(names: Collection[str], patterns: Sequence[str]) -> list[str]:
    """The names that match any pattern. Unlike in fnmatch, a wildcard does not match `/`."""
    return [
        name
        for name in names
        if any(fnmatchcase(name, p) and name.count("/") == p.count("/") for p in patterns)
    ]


def weight_files(folder: Path, entry: str) -> list[str]:
    """The files that hold the weights: `entry` itself, or those it lists if it is an index."""
    if not entry.endswith(".index.json"):
        return [entry]
    return sorted(set(read_json(folder / entry).get("weight_map", {}).values()))
