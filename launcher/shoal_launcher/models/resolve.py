"""Finds a model or an adapter: in a folder, in the download cache, or on the Hugging Face Hub."""

import json
import logging
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from shoal_launcher.errors import LaunchError
from shoal_launcher.settings.declarations import Settings
from shoal_shard.config import StartupError, require_enough_heads

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RepositoryLayout:
    """The files of one kind of repository, as patterns."""

    kind: str
    config: str
    extras: Sequence[str]
    weights: Sequence[str]  # the first of these that exists; an index stands for the files it names


@dataclass(frozen=True)
class Snapshot:
    path: Path
    sha: str | None = None
    pipeline_tag: str | None = None


_HEAD_COUNT_KEYS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
_TOKENIZER = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("*.model", "*.tiktoken", "chat_template.*", "additional_chat_templates/*.jinja"),
)
MODEL = RepositoryLayout(
    kind="model",
    config="config.json",
    extras=("generation_config.json", *_TOKENIZER),
    weights=(
        *("model.safetensors", "model.safetensors.index.json"),
        *("pytorch_model.bin", "pytorch_model.bin.index.json"),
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
    """Unlike fnmatch's, these wildcards stay within one folder."""
    return [
        name
        for name in names
        if any(fnmatchcase(name, p) and name.count("/") == p.count("/") for p in patterns)
    ]


def weight_files(folder: Path, entry: str) -> list[str]:
    if not entry.endswith(".index.json"):
        return [entry]
    return sorted(set(read_json(folder / entry).get("weight_map", {}).values()))


def _check_heads(config: dict[str, Any], settings: Settings) -> None:
    config = config.get("text_config") or config
    heads = next((config[key] for key in _HEAD_COUNT_KEYS if key in config), None)
    try:
        if isinstance(heads, int):
            require_enough_heads(settings.model_id, heads, settings.world_size)
    except StartupError as error:
        raise LaunchError(str(error)) from None


def resolve_model(settings: Settings, *, weights: bool = True) -> Settings:
    """Fills in the model's path. Too many shards are refused before any weights are fetched."""
    if settings.model_path:
        return settings
    layout = MODEL
    if settings.trust_remote_code:
        layout = replace(layout, extras=(*layout.extras, "*.py"))
    if not weights:
        layout = replace(layout, weights=())
    override = settings.weights_cache_override
    source = str(override.absolute()) if override else settings.model_id
    check = partial(_check_heads, settings=settings)
    found = _resolve(source, settings.revision, layout, settings, check)
    return replace(
        settings, model_path=found.path, model_sha=found.sha, model_pipeline_tag=found.pipeline_tag
    )


def resolve_adapters(settings: Settings) -> dict[str, Path]:
    """Each adapter's folder, by the id that requests will use."""
    folders: dict[str, Path] = {}
    for entry in settings.lora_adapters:
        name, equals, folder = entry.partition("=")
        name, _, revision = name.partition("@")
        if not name or (equals and not folder):
            raise LaunchError(f"--lora-adapters {entry}: write ID, ID@REVISION or ID=FOLDER")
        if name in folders:
            raise LaunchError(f"--lora-adapters names {name} twice")
        source = str(Path(folder).expanduser().absolute()) if folder else name
        folders[name] = _resolve(source, revision or None, ADAPTER, settings, lambda _: None).path
    return folders


def _resolve(
    source: str,
    revision: str | None,
    layout: RepositoryLayout,
    settings: Settings,
    check: Callable[[dict[str, Any]], None],
) -> Snapshot:
    folder = Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib's raises on ~unknown)
    if source and os.path.isdir(folder):  # noqa: PTH112 (pathlib's raises on a name too long)
        if not (folder / layout.config).exists():
            raise LaunchError(f"{folder} holds no {layout.kind}: it has no {layout.config}")
        check(read_json(folder / layout.config))
        if revision:
            logger.warning("Revision %s is ignored: %s is a folder", revision, source)
        return Snapshot(folder.absolute())
    if source.startswith(("/", ".", "~")):
        raise LaunchError(f"{layout.kind} {source} is not a folder: give the folder or a Hub id")

    from shoal_launcher.models.hub import Repository  # 0.3 s of imports that a folder does without

    return Repository(source, revision, layout, settings).fetch(check)
