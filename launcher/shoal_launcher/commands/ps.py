"""`shoal ps`: the models of a running server, and what each is doing."""

import time
from dataclasses import replace
from typing import TYPE_CHECKING

import click

from shoal_launcher.commands.client_options import Remote, remote_options
from shoal_launcher.commands.tables import duration_text, print_table, size_text
from shoal_launcher.commands.terminal import printable
from shoal_launcher.settings.repeats import StrictCommand

if TYPE_CHECKING:
    from shoal import ModelStatus

_TITLES = ("NAME", "TASKS", "STATE", "MEMORY", "CONTEXT", "RUNNING", "WAITING", "UNLOADS")
_TIMEOUT_SECONDS = 15


@click.command(cls=StrictCommand)
@remote_options
def ps(remote: Remote) -> None:
    """List a running server's models, and which are loaded.

    MEMORY is what a model counts for in the server's budget while it is loaded.
    """
    from shoal._connection import listed_addresses

    addresses, failures = listed_addresses(",".join(remote.servers)), []
    for address in addresses:
        try:
            with replace(remote, servers=[address]).connect() as client:
                models = client.models(timeout=_TIMEOUT_SECONDS)
        except click.ClickException as error:
            failures.append(error)
            continue
        if addresses[1:]:
            click.echo(f"{address}:")
        print_table([_TITLES, *map(_row, models)], numbers=range(3, 7))
        for model in models:
            if model.state == "failed":
                click.echo(printable(f"{model.name} failed: {model.error}"))
    for failure in failures[:-1]:
        failure.show()
    if failures:
        raise failures[-1]


def _row(model: "ModelStatus") -> tuple[str, ...]:
    until = model.expires_at
    return (
        model.name,
        ",".join(model.tasks),
        model.state,
        size_text(model.memory_bytes or None),
        f"{model.max_total_tokens:,}" if model.max_total_tokens else "-",
        str(model.running),
        str(model.waiting),
        f"in {duration_text(until - time.time())}" if until else "-",
    )
