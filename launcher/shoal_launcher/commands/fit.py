"""`shoal fit`: its flags, and its report."""

import dataclasses
import json
import os
import sys
from typing import TYPE_CHECKING

import click

from shoal_common.model_files.support import Support
from shoal_launcher.commands.server_flags import command_with_settings
from shoal_launcher.commands.tables import print_table, size_text
from shoal_launcher.commands.terminal import printable
from shoal_launcher.settings import checks, devices
from shoal_launcher.settings.declarations import Settings

if TYPE_CHECKING:
    from shoal_launcher.models.fitting import Fit, Memory

_FLAGS = (
    *("revision", "dtype", "quantize", "kv_cache_dtype", "rope_scaling", "rope_factor", "pooling"),
    *("trust_remote_code", "huggingface_hub_cache", "device", "num_shard", "backend"),
    *("cuda_memory_fraction", "max_batch_prefill_tokens", "speculate", "max_images"),
    *("mmproj", "override_generation_config"),
)
_ANSWERS = {True: "yes", False: "no", None: "-"}


@command_with_settings(*_FLAGS, name="fit")
@click.argument("model")
@click.option(
    "--context",
    metavar="TOKENS",
    type=click.IntRange(min=1),
    help="The length of a conversation, prompt and answer together.  "
    "[default: 8192, or the model's if less]",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with sizes in bytes.")
def fit(model: str, context: int | None, as_json: bool, settings: Settings) -> None:
    """Say whether a model runs here, and in how much memory.

    MODEL is named as for `shoal serve`, and the flags mean the same. No weights are downloaded.

    Exit status: 1 if Shoal cannot run it or it does not fit, and otherwise 0.
    """
    from shoal_launcher.models.fitting import fit_model

    settings = checks.validate_and_complete(dataclasses.replace(settings, model_id=model))
    assignment = devices.assign(settings, devices.inspect_machine(), os.environ)
    settings = dataclasses.replace(
        settings, device=assignment.device, world_size=assignment.num_shard
    )
    found = fit_model(settings, context)
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(found), indent=2))
    else:
        _report(found)
    sys.exit(int(found.support is Support.REFUSED or found.fits is False))


def _report(found: "Fit") -> None:
    click.echo(printable(_verdict(found)))
    if found.support is not Support.REFUSED:
        is_gguf = found.files[0].lower().endswith(".gguf")
        size = size_text(found.download_bytes) if found.download_bytes else "still"
        state = f"{size} to download" if found.missing_files else "already here"
        click.echo(printable(f"{found.files[0] if is_gguf else 'Its weights'}: {state}.\n"))
        if found.memory:
            _report_memory(found, found.memory)
        else:
            click.echo(
                "They are pickles, whose sizes in memory are known only after `shoal pull`. Expect "
                f"about the size of the download, of {size_text(found.available_bytes)} available."
            )
    if found.variants:
        rows = [
            (x.name, size_text(x.download_bytes), size_text(x.total_bytes), _ANSWERS[x.fits])
            for x in found.variants
        ]
        click.echo()
        print_table([("CHOICE", "FILE SIZE", "TOTAL MEMORY", "FITS"), *rows], numbers=[1, 2])
        if any(x.name.lower().endswith(".gguf") for x in found.variants):
            click.echo("To choose a file, put a colon and its name after the model's.")


def _verdict(found: "Fit") -> str:
    match found.support:
        case Support.NATIVE:
            return f"{found.model} runs natively{': ' if found.how else ''}{found.how}."
        case Support.FALLBACK:
            return (
                f"{found.model} runs through transformers' own modules, which is slower, and makes "
                f"these figures rougher: {found.reason}"
            )
        case Support.REFUSED:
            return f"Shoal cannot run {found.model}: {found.reason}"


def _report_memory(found: "Fit", memory: "Memory") -> None:
    on_cpu = found.device == "cpu"
    rows = [
        ("Weights", memory.weights_bytes),
        (f"Cache for {memory.context:,} tokens", memory.cache_bytes),
        ("Shoal itself" if on_cpu else "A step's buffers", memory.process_bytes),
        ("Total", memory.total_bytes),
        ("Available now" if on_cpu else "Available on the GPUs", found.available_bytes),
    ]
    print_table([(name, size_text(size)) for name, size in rows], numbers=[1])
    longest = memory.longest_that_fits
    if longest == memory.max_context:
        click.echo(f"\nIt fits, even with its whole context of {longest:,} tokens.")
    elif found.fits:
        click.echo(f"\nIt fits, with up to {longest:,} of its {memory.max_context:,} tokens.")
    else:
        click.echo(
            "\nIt does not fit" + (f", but would with {longest:,} tokens." if longest else ".")
        )
    if found.fits and memory.self_draft_bytes:
        click.echo(
            f"If there is room, a 4-bit copy for faster answers takes "
            f"{size_text(memory.self_draft_bytes)} more. --speculate 0 leaves it out."
        )
