"""`shoal batch`: its flags, its progress bar and its summary."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

import click

from shoal_launcher.commands.client_options import (
    Remote,
    chat_option,
    generation_options,
    note,
    remote_options,
    system_option,
)
from shoal_launcher.errors import LaunchError

if TYPE_CHECKING:
    from shoal._batch.job import BatchJob

_ROWS_FAILED, _UNFINISHED, _INTERRUPTED = 1, 3, 130
_LOG_SECONDS = 30


@click.command()
@click.argument(
    "source", metavar="INPUT", type=click.Path(exists=True, dir_okay=False, allow_dash=True)
)
@click.option(
    "--output",
    "-o",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The JSON Lines file to write, or to resume.",
)
@click.option(
    "--format",
    type=click.Choice(["text", "jsonl", "json", "csv", "tsv"], case_sensitive=False),
    help="The input's format.  [default: detected from its name and content]",
)
@click.option("--column", metavar="NAME", help="The column or field that holds the prompt.")
@click.option("--id-column", metavar="NAME", help="The column or field that holds the id.")
@click.option(
    "--ignore-column",
    metavar="NAME",
    multiple=True,
    help="A column or field to ignore although it has a parameter's name. Repeatable.",
)
@click.option("--encoding", metavar="NAME", help="The input's encoding, if not UTF-8 or UTF-16.")
@click.option("--model-id", help="Start a private server for this model, in place of --server.")
@click.option(
    "--serve-args", metavar="FLAGS", help="More flags for that server, like '--num-shard 2'."
)
@chat_option
@system_option
@remote_options
@generation_options(max_new_tokens=256)
def batch(
    source: str,
    output: Path,
    model_id: str | None,
    serve_args: str | None,
    as_chat: bool,
    system: str | None,
    remote: Remote,
    parameters: dict[str, Any],
    **input_options: Any,
) -> None:
    """Answer every prompt in a file, resumably.

    INPUT is text with a prompt a line, JSON Lines, a JSON array, CSV or TSV; - is standard input.
    If the job is stopped in any way, run the same command again to finish it.

    Exit status: 0 if every row has an answer, 1 if some failed, 3 if the job is unfinished.
    """
    from shoal._batch import BatchError
    from shoal._batch.inputs import InputOptions, read_rows
    from shoal._batch.job import JobSettings, open_job

    serve = _serve_arguments(model_id, serve_args, remote)
    if str(output) == "-":
        raise click.UsageError("--output must be a file, which a job needs in order to resume")
    settings = JobSettings(parameters=parameters, chat=as_chat, system=system)
    try:
        with (
            read_rows(
                None if source == "-" else Path(source), InputOptions(**input_options)
            ) as rows,
            open_job(rows, settings, output) as job,
        ):
            for text in rows.notes:
                note(text)
            if job.tally.rows:
                note(f"{job.tally.rows:,} of {rows.count:,} rows are already done.")
            try:
                if not job.complete:
                    with _server(serve, remote) as server:
                        _run(job, rows.count, server)
            finally:
                _summarise(job, rows.count, output)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except click.UsageError:
        raise
    except (BatchError, LaunchError, click.ClickException) as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(_UNFINISHED)
    sys.exit(_ROWS_FAILED if job.tally.failed else 0)


def _serve_arguments(model_id: str | None, flags: str | None, remote: Remote) -> list[str] | None:
    """The arguments of the private server that --model-id asks for, or None without that flag."""
    if model_id is None:
        if flags:
            raise click.UsageError("--serve-args needs --model-id")
        return None
    if remote.server:
        raise click.UsageError("give --server or --model-id, not both")
    try:
        return ["--model-id", model_id, *shlex.split(flags or "")]
    except ValueError as error:
        raise click.UsageError(f"--serve-args: {error}") from None


@contextmanager
def _server(serve: list[str] | None, remote: Remote) -> Iterator[Remote]:
    """Yields the server to call: `remote`, or a private one started with the arguments `serve`."""
    if serve is None:
        yield remote
        return
    from shoal_launcher.processes.local import local_server

    note(f"Starting a server for {serve[1]}.")
    with local_server(serve) as addresses:
        yield Remote(addresses.grpc)


def _run(job: "BatchJob", total: int, remote: Remote) -> None:
    """Runs the job, with a progress bar on a terminal and periodic progress lines elsewhere."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        console=console,
        refresh_per_second=2,
        speed_estimate_period=120,
        transient=True,
        disable=not console.is_terminal,
    )
    task = bar.add_task("", total=total, completed=job.tally.rows)
    meter = _SpeedMeter(job)
    logged = meter.started

    def on_progress() -> None:
        nonlocal logged
        bar.update(task, completed=job.tally.rows, description=meter.rates())
        if bar.disable and monotonic() > logged + _LOG_SECONDS:
            logged = monotonic()
            left = meter.seconds_for(total - job.tally.rows)
            note(f"{job.tally.rows:,} of {total:,} rows, {meter.rates()}, {left:,.0f} s left")

    with remote.connect() as client, bar:
        job.run(client, on_progress)
    if meter.rows:
        note(f"Ran {meter.rows:,} rows in {monotonic() - meter.started:,.1f} s: {meter.rates()}.")


class _SpeedMeter:
    """Measures the speed of this run, leaving out the rows that earlier runs finished."""

    def __init__(self, job: "BatchJob") -> None:
        self._job = job
        self._rows_before, self._tokens_before = job.tally.rows, job.tally.generated_tokens
        self.started = monotonic()

    @property
    def rows(self) -> int:
        return self._job.tally.rows - self._rows_before

    def seconds_for(self, rows: int) -> float:
        return rows * (monotonic() - self.started) / max(self.rows, 1)

    def rates(self) -> str:
        seconds = monotonic() - self.started
        tokens = self._job.tally.generated_tokens - self._tokens_before
        return f"{self.rows / seconds:,.1f} rows/s, {tokens / seconds:,.0f} tokens/s"


def _summarise(job: "BatchJob", total: int, output: Path) -> None:
    tally = job.tally
    if not job.complete:
        if tally.rows:
            done = f"{tally.rows:,} of {total:,} rows are saved"
            click.echo(f"{done}. Run the same command again to finish.", err=True)
        return
    click.echo(
        f"{output}: {tally.rows - tally.failed:,} answered, {tally.failed:,} failed, "
        f"{tally.generated_tokens:,} tokens generated.",
        err=True,
    )
    if tally.cut_short:
        note(f"{tally.cut_short:,} of the answers stopped at their limit of new tokens.")
    if tally.first_error:
        click.echo(f"One failure: {tally.first_error}", err=True)
