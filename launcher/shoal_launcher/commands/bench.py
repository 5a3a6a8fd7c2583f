"""`shoal bench`: its flags, and the order in which it measures and reports."""

import dataclasses
import importlib.util
import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import click

from shoal_launcher.commands.client_options import api_key_option
from shoal_launcher.commands.terminal import note
from shoal_launcher.settings.repeats import StrictCommand

if TYPE_CHECKING:
    from shoal._bench.driver import BenchTarget
    from shoal._bench.workloads import Workload

_NEW_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_MAX_CLIENTS = 4096


def _parse_range(_context: click.Context, _option: click.Parameter, text: str | None) -> Any:
    if text is None:
        return None
    match = re.fullmatch(r"([1-9][0-9]{0,6})(?:-([1-9][0-9]{0,6}))?", text)
    if not match or int(match[1]) > int(match[2] or match[1]):
        raise click.BadParameter(f"{text!r} is not a count like 128, or a range like 32-256")
    return int(match[1]), int(match[2] or match[1])


def _parse_client_counts(
    _context: click.Context, option: click.Parameter, text: str | None
) -> list[int]:
    clients = click.IntRange(1, _MAX_CLIENTS)
    return [clients(part, option) for part in text.split(",")] if text else []


@click.command(cls=StrictCommand)
@click.argument("servers", nargs=-1, metavar="[[NAME=]URL[#MODEL]]...")
@click.option(
    "--workloads",
    metavar="NAMES",
    help="Some of single,chat,long,prefix,deep, or with --prompts, talk,talk-sampled.  "
    "[default: the first four, chat if a size is given, or talk with --prompts]",
)
@click.option(
    "--prompts",
    "prompts_path",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Real prompts, whose answers end by themselves: one on each line, or a .jsonl file of "
    "objects with a `prompt`.",
)
@click.option(
    "--concurrency", metavar="N,...", callback=_parse_client_counts, help="Concurrent clients."
)
@click.option("--requests", type=click.IntRange(min=1), help="Requests in each round.")
@click.option(
    "--prompt-tokens",
    metavar="N[-M]",
    callback=_parse_range,
    help="Prompt tokens in each request, after any shared prefix.",
)
@click.option(
    "--new-tokens",
    metavar="N[-M]",
    callback=_parse_range,
    help="Tokens to generate for each request.",
)
@click.option(
    "--shared-tokens",
    type=click.IntRange(min=0),
    help="Tokens in a prefix that all the requests of a round share.",
)
@click.option("--rounds", type=click.IntRange(min=1), default=3, show_default=True)
@click.option(
    "--model", help="The model's name in requests.  [default: each server's first that generates]"
)
@api_key_option
@click.option(
    "--timeout",
    type=click.FloatRange(0, 86_400, min_open=True),
    default=300,
    show_default=True,
    help="Stop with an error if a server sends nothing for this many seconds.",
)
@click.option("--json", "json_path", type=_NEW_FILE, help="Write the figures of every round here.")
@click.option("--plot", type=_NEW_FILE, help="Draw throughput against latency: .png, .svg or .pdf.")
def bench(
    servers: tuple[str, ...],
    workloads: str | None,
    prompts_path: Path | None,
    concurrency: list[int],
    rounds: int,
    model: str | None,
    api_key: str | None,
    timeout: float,
    json_path: Path | None,
    plot: Path | None,
    **sizes: Any,
) -> None:
    """Measure a running server, or race several.

    Streams /v1/completions from any OpenAI-style server that honours ignore_eos, or with --prompts,
    /v1/chat/completions. A URL may be just a port on this machine; the default is 3000. Several
    servers take turns, round by round, and "ratio" is the first server's throughput divided by that
    of the server in the row. 3000#a 3000#b races two models of one server.
    """
    from shoal._bench import BenchError, report
    from shoal._bench.driver import parse_targets
    from shoal._bench.prompts import read_prompts
    from shoal._bench.race import race

    _check_outputs(json_path, plot)
    sizes = {name: size for name, size in sizes.items() if size is not None}
    results = []
    try:
        prompts = read_prompts(prompts_path) if prompts_path else ()
        chosen = _choose_workloads(workloads, concurrency, sizes, prompts)
        targets = parse_targets(servers or ("3000",), model, api_key, timeout)
        for result in race(_without_a_stray_key(targets), chosen, rounds, note):
            results.append(result)
    except BenchError as error:
        raise click.ClickException(str(error)) from None
    finally:
        if results:  # report the finished workloads even if a later one failed
            report.print_table(results)
            if json_path:
                json_path.write_text(json.dumps(report.to_json(results), indent=2) + "\n")
            if plot:
                report.draw(results, plot)


def _without_a_stray_key(targets: list["BenchTarget"]) -> list["BenchTarget"]:
    """A key that is only in the environment goes to the first server's host, and to no rival's."""
    source = click.get_current_context().get_parameter_source("api_key")
    if source is not click.core.ParameterSource.ENVIRONMENT:
        return targets
    own = urlsplit(targets[0].url).hostname
    return [
        each if urlsplit(each.url).hostname == own else dataclasses.replace(each, api_key=None)
        for each in targets
    ]


def _check_outputs(json_path: Path | None, plot: Path | None) -> None:
    """Refuses an unusable --json or --plot before any time is spent on measuring."""
    for path in filter(None, (json_path, plot)):
        if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise click.UsageError(f"cannot write {path}: its folder is missing or read-only")
    if plot and plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise click.UsageError(f"--plot is {plot}: it must end in {', '.join(_PLOT_SUFFIXES)}")
    if plot and importlib.util.find_spec("matplotlib") is None:
        raise click.UsageError("--plot needs matplotlib: install Shoal with its `plot` extra")


def _choose_workloads(
    names: str | None, concurrency: list[int], sizes: dict[str, Any], prompts: tuple[str, ...]
) -> list["Workload"]:
    """The named workloads with `sizes` applied, once for each number of clients.

    A workload that differs from its standard definition gets a star after its name.
    """
    from shoal._bench.workloads import DEFAULT_WORKLOADS, TEXT_WORKLOADS, WORKLOADS

    known, default = WORKLOADS, "chat" if sizes or concurrency else DEFAULT_WORKLOADS
    if prompts:
        known, default = TEXT_WORKLOADS, "talk"
        if sizes.keys() & {"prompt_tokens", "shared_tokens"}:
            raise click.UsageError("--prompts takes no --prompt-tokens or --shared-tokens")
    chosen = []
    for name in (names or default).replace(" ", "").split(","):
        if name in TEXT_WORKLOADS and not prompts:
            raise click.UsageError(f"the workload {name} needs real text: give --prompts FILE")
        if name not in known:
            kind = "a workload for --prompts" if prompts else "a workload"
            raise click.UsageError(f"{name!r} is not {kind}. These are: {', '.join(known)}")
        loads: list[dict[str, Any]] = [
            {"clients": n, "requests": max(4, 2 * n)} for n in concurrency
        ]
        for load in loads or [{}]:
            workload = dataclasses.replace(known[name], **(load | sizes))
            label = name if workload == known[name] else f"{name}*"
            clients = min(workload.clients, workload.requests)
            chosen.append(
                dataclasses.replace(workload, name=label, clients=clients, prompts=prompts)
            )
    return chosen
