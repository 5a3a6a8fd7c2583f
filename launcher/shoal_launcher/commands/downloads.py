"""`shoal pull` and `shoal list`: filling the download cache, and saying what is in it."""

import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path

import click

from shoal_launcher.commands.server_flags import command_with_settings
from shoal_launcher.commands.tables import duration_text, print_table, size_text
from shoal_launcher.commands.terminal import note, printable
from shoal_launcher.errors import LaunchError
from shoal_launcher.settings import checks
from shoal_launcher.settings.declarations import Settings

_PULL_FLAGS = "revision", "trust_remote_code", "override_generation_config", "huggingface_hub_cache"


@command_with_settings(*_PULL_FLAGS, name="pull")
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
def pull(models: tuple[str, ...], settings: Settings) -> None:
    """Download models, so that they start at once, or offline.

    MODEL is OWNER/NAME on the Hugging Face Hub, or OWNER/NAME:Q4_K_M for one of its GGUF files.
    Only the files that Shoal reads are fetched, and none of a model that it cannot run. If one
    fails, the others are still fetched, and the exit status is 1.
    """
    has_failed = False
    for name in models:
        try:
            _pull(checks.validate_and_complete(replace(settings, model_id=name)))
        except LaunchError as error:
            click.echo(f"Error: {printable(str(error))}", err=True)
            has_failed = True
    sys.exit(int(has_failed))


def _pull(settings: Settings) -> None:
    from shoal_common.model_files.support import Support
    from shoal_launcher.models.fitting import assess_quietly
    from shoal_launcher.models.resolve import resolve_model
    from shoal_launcher.models.stand_ins import HubFiles

    model, name = assess_quietly(settings), settings.model_id
    if model.support is Support.REFUSED:
        raise LaunchError(model.reason)
    files = HubFiles(model, settings.huggingface_hub_cache)
    if missing := files.missing_sizes():
        _require_disk_space(sum(missing), settings)
        note(f"Pulling {name}: {size_text(sum(missing) or None)}")
    found = resolve_model(settings)
    size = size_text(sum(path.stat().st_size for x in model.files if (path := files.cached(x))))
    state = "is downloaded" if missing else "is already here"
    click.echo(printable(f"{name} {state}: {size} in {found.model_path}"))
    if model.support is Support.FALLBACK:
        note(f"It will run through transformers' own modules, which is slower: {model.reason}")


def _require_disk_space(size: int, settings: Settings) -> None:
    from huggingface_hub import constants

    cache = Path(settings.huggingface_hub_cache or constants.HF_HUB_CACHE).expanduser().absolute()
    free = shutil.disk_usage(next(x for x in (cache, *cache.parents) if x.exists())).free
    if size > free:
        raise LaunchError(
            f"{settings.model_id} needs {size_text(size)}, but {cache} has {size_text(free)} "
            "free: make room, or set HF_HOME to a folder on another disk"
        )


@command_with_settings("huggingface_hub_cache", name="list")
def list_downloads(settings: Settings) -> None:
    """List the models that have been downloaded.

    The cache is shared with other programs, so it may hold models that Shoal cannot run.
    """
    from shoal_launcher.models.downloaded import downloaded_models

    if not (models := downloaded_models(settings.huggingface_hub_cache)):
        note("No model has been downloaded. `shoal pull MODEL` fetches one.")
        return
    rows = [
        (
            model.name,
            model.revision,
            model.kind,
            size_text(model.size),
            f"{duration_text(time.time() - model.modified)} ago" if model.is_whole else "in part",
        )
        for model in models
    ]
    print_table([("NAME", "REVISION", "TYPE", "SIZE", "DOWNLOADED"), *rows], numbers=[3])
