"""The order of the work of `shoal batch`. It is imported only when the command runs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import click

from shoal import Client
from shoal_batch.export.exporter import check_export, export
from shoal_batch.inputs import read_rows
from shoal_batch.job.results import Tally
from shoal_batch.job.resume import open_job
from shoal_batch.job.runner import BatchJob
from shoal_batch.job.settings import JobSettings
from shoal_batch.job.store import open_store
from shoal_batch.migrations import version_of
from shoal_batch.rows.parser import InputOptions
from shoal_batch.rows.table import InputRows
from shoal_launcher.commands.batch_progress import run_with_progress, summarise
from shoal_launcher.commands.client_options import Remote
from shoal_launcher.commands.terminal import note


def run_batch(
    source: Path | None,
    options: InputOptions,
    flags: JobSettings,
    connection: AbstractContextManager[Client],
    output: Path,
    table: Path | None,
    overwrite: bool,
    retry: bool,
) -> Tally:
    """Answers the rows of `source` in `output`, and exports them to `table` if that is given."""
    with (
        open_store(output) as store,
        read_rows(source, options, version := version_of(store)) as rows,
    ):
        settings = version.settings(flags)
        job = open_job(rows, settings, store, version, retry=retry)
        if table:
            check_export(job, rows, table, overwrite=overwrite)
        for text in rows.notes:
            note(text)
        # Rows that fail in a job's first run would only fail again with the same limits.
        _answer(job, rows, settings if retry and job.tally.rows else None, connection)
        summarise(job, output)
        if table:
            notes = export(job, rows, table, overwrite=overwrite)
            click.echo(f"{table}: {rows.count:,} rows exported.", err=True)
            for text in notes:
                note(text)
    return job.tally


def _answer(
    job: BatchJob,
    rows: InputRows,
    retry_settings: JobSettings | None,
    connection: AbstractContextManager[Client],
) -> None:
    """Finishes the job, then redoes its failed rows if asked. It connects only if it has work."""
    if job.tally.rows:
        note(f"{job.tally.rows:,} of {rows.count:,} rows are already done.")
    if job.complete and not (retry_settings and job.tally.to_redo):
        return
    with connection as client:
        if not job.complete:
            run_with_progress(job, client)
        if retry_settings and job.tally.to_redo:
            with job.retrying(rows, retry_settings) as retry:
                done = retry.tally.rows
                already = f", of which {done:,} are already done" if done else ""
                note(f"Rows to redo: {retry.rows.count:,}{already}.")
                run_with_progress(retry, client)


@contextmanager
def connect(serve: list[str] | None, remote: Remote) -> Iterator[Client]:
    """Connects to `remote`, or to a private server started with the arguments `serve`."""
    if serve is None:
        with remote.connect() as client:
            yield client
        return
    from shoal_launcher.processes.local import local_server  # a tenth of a short job's time

    note(f"Starting a server for {serve[1]}.")
    with local_server(serve) as addresses, Remote([addresses.grpc]).connect() as client:
        yield client
