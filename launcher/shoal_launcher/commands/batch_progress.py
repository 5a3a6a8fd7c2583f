"""What `shoal batch` shows while a job runs, and when it ends."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic

import click

from shoal import Client
from shoal_batch.job.runner import BatchJob
from shoal_launcher.commands.terminal import note, printable

_LOG_SECONDS = 30


def run_with_progress(job: BatchJob, client: Client) -> None:
    """Runs the job, with a progress bar on a terminal and periodic progress lines elsewhere."""
    meter, total = _SpeedMeter(job), job.rows.count
    shown = _bar if sys.stderr and sys.stderr.isatty() else _lines
    try:
        with shown(job, meter) as on_progress:
            job.run(client, on_progress)
    finally:
        if job.tally.rows and not job.complete:
            done = f"{job.tally.rows:,} of {total:,} rows are saved"
            click.echo(f"{done}. Run the same command again to finish.", err=True)
    if meter.rows:
        note(f"Ran {meter.rows:,} rows in {monotonic() - meter.started:,.1f} s: {meter.rates()}.")


class _SpeedMeter:
    """Measures the speed of this run, leaving out the rows that earlier runs finished."""

    def __init__(self, job: BatchJob) -> None:
        self._job = job
        self._rows_before, self._tokens_before = job.tally.rows, job.tally.tokens
        self.started = monotonic()

    @property
    def rows(self) -> int:
        return self._job.tally.rows - self._rows_before

    def rates(self) -> str:
        seconds = monotonic() - self.started
        tokens = self._job.tally.tokens - self._tokens_before
        return f"{self.rows / seconds:,.1f} rows/s, {tokens / seconds:,.0f} tokens/s"


@contextmanager
def _bar(job: BatchJob, meter: _SpeedMeter) -> Iterator[Callable[[], None]]:
    from rich import progress  # slow to import
    from rich.console import Console

    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        console=Console(stderr=True),
        refresh_per_second=2,
        speed_estimate_period=120,
        transient=True,
    )
    task = bar.add_task("", total=job.rows.count, completed=job.tally.rows)
    with bar:
        yield lambda: bar.update(task, completed=job.tally.rows, description=meter.rates())


@contextmanager
def _lines(job: BatchJob, meter: _SpeedMeter) -> Iterator[Callable[[], None]]:
    logged, total = meter.started, job.rows.count

    def on_progress() -> None:
        nonlocal logged
        if monotonic() > logged + _LOG_SECONDS:
            logged = monotonic()
            left = (total - job.tally.rows) * (logged - meter.started) / meter.rows
            note(f"{job.tally.rows:,} of {total:,} rows, {meter.rates()}, {left:,.0f} s left")

    yield on_progress


def summarise(job: BatchJob, output: Path) -> None:
    """Says how a complete job went, and how to redo what went wrong."""
    tally = job.tally
    cut = f"{tally.cut:,} cut short, " if tally.cut else ""
    click.echo(
        f"{output}: {tally.rows - tally.to_redo:,} answered, {tally.failed:,} failed, {cut}"
        f"{tally.tokens:,} tokens {'read' if tally.pooled_tokens else 'generated'}.",
        err=True,
    )
    if job.model_ids[1:]:
        note(f"The lines went to {', '.join(job.model_ids)}. Each answer names its `model`.")
    if tally.at_limit:
        note(f"{tally.at_limit:,} of the answers stopped at their limit of new tokens.")
    if tally.first_error:
        click.echo(f"One failure: {printable(tally.first_error)}", err=True)
        note("To redo the failed rows, mend them or change the limits, and add --retry-failed.")
    if tally.cut:
        click.echo(
            "The rows that were cut short stopped in the middle of their JSON, tool call, regex or "
            "reasoning. To redo them, add --retry-failed and raise --max-new-tokens, or the row's "
            "own limit if it has one.",
            err=True,
        )
