"""Finds a model or an adapter: in a folder, in the download cache, or on the Hugging Face Hub."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from shoal_launcher.errors import LaunchError
from shoal_launcher.models.layouts import ADAPTER, MODEL, RepositoryLayout, Snapshot, read_json
from shoal_launcher.settings.declarations import Settings
from shoal_shard.config import StartupError, require_enough_heads

_HEAD_COUNT_KEYS = ("num_attention_heads", "n_head", "n_heads", "num_heads")

logger = logging.getLogger(__name__)


def _check_heads(config: dict[str, Any], settings: Settings) -> None:
    config = config.get("text_config") or config
    heads = next((config[key] for key in _HEAD_COUNT_KEYS if key in config), None)
    try:
        if isinstance(heads, int):
            require_enough_heads(settings.model_id, heads, settings.world_size)
    except StartupError as error:
        raise LaunchError(str(error)) from None


def resolve_model(settings: Settings, *, weights: bool = True) -> Settings:
    """Returns the settings with the model's path filled in, downloading the model if necessary.

    The shard count is checked against the model's attention heads before any weights are
    downloaded. The router passes `weights=False`, since it needs only the config and tokenizer.
    """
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
    """Finds `source` as a folder, or else on the Hub. `check` may raise to refuse its config."""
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

    # Imported here because huggingface_hub is slow to import, and a local folder does not need it.
    from shoal_launcher.models.hub import Repository

    return Repository(source, revision, layout, settings).fetch(check)
