"""The flags with which a command finds a server and its model.

`--help` imports this module, so it must not import the client or gRPC at the top level.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from shoal_launcher.commands.addresses import grpc_address_behind
from shoal_launcher.commands.terminal import note
from shoal_launcher.settings.flags import FILE

if TYPE_CHECKING:
    from shoal import Client, ServerInfo


Callback = Callable[..., None]
_URL = re.compile(r"https?://")

api_key_option = click.option(
    "--api-key",
    envvar="SHOAL_API_KEY",
    show_envvar=True,
    hide_input=True,
    help="The server's API key.",
)
system_option = click.option("--system", metavar="TEXT", help="A system message. Implies a chat.")
model_option = click.option(
    "--model",
    metavar="NAME",
    help="Which of the server's models to use.  [default: the first that can do the task]",
)
chat_option = click.option(
    "--chat", "as_chat", is_flag=True, help="Send text as a user's message, in the chat template."
)


@dataclass(frozen=True)
class Remote:
    """The addresses and credentials of the server, or the replicas, that a command calls."""

    servers: Sequence[str]
    api_key: str | None = None
    tls: bool = False
    tls_ca: Path | None = None
    model: str | None = None

    @contextmanager
    def connect(self) -> Iterator["Client"]:
        """Yields a client. A ShoalError in the block ends the command with a one-line message."""
        from shoal import AuthenticationError, Client, ShoalError, UnavailableError
        from shoal._connection import listed_addresses

        try:
            given = listed_addresses(",".join(self.servers))
            tls = self.tls_ca or self.tls or any(each.startswith("https://") for each in given)
            addresses = self._grpc_addresses(given)
            client = Client(addresses, model=self.model, api_key=self.api_key, tls=tls)
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        try:
            with client:
                yield client
        except AuthenticationError as error:
            raise click.ClickException(f"{error}. Pass --api-key or set SHOAL_API_KEY") from None
        except ShoalError as error:
            unreached = client.addresses if isinstance(error, UnavailableError) else ()
            advice = filter(None, map(self._if_http_port, unreached))
            raise click.ClickException(next(advice, str(error))) from None

    def _grpc_addresses(self, given: Sequence[str]) -> list[str]:
        """Asks each URL for its gRPC address. One that is silent is left out, if others are not."""
        found = {
            each: grpc_address_behind(each, self.tls_ca) if _URL.match(each) else each
            for each in given
        }
        if not any(found.values()):
            return list(given)  # for the client to refuse, with its advice
        for url in (url for url, address in found.items() if not address):
            note(f"[No server answers at {url}, so it is left out.]")
        return [address for address in found.values() if address]

    def _if_http_port(self, address: str) -> str | None:
        """What to tell a user who gave the server's HTTP port for its gRPC port."""
        scheme = "https" if self.tls or self.tls_ca else "http"
        right = grpc_address_behind(f"{scheme}://{address}", self.tls_ca)
        if right in (None, address):
            return None
        return f"{address} is the server's HTTP port. Pass its gRPC port: --server {right}"


def remote_options(command: Callback) -> Callback:
    """Adds the connection flags, and passes their values to the command as `remote`.

    It takes the value of `model_option` too, if the command has that.
    """

    @click.option(
        "--server",
        "servers",
        metavar="HOST:PORT",
        multiple=True,
        help="The server's gRPC address, or its URL. Repeat it for several replicas.  "
        "[env var: SHOAL_SERVER; default: 127.0.0.1:3001]",
    )
    @api_key_option
    @click.option(
        "--tls", is_flag=True, help="Use TLS, trusting the public certificate authorities."
    )
    @click.option("--tls-ca", type=FILE, help="Use TLS, trusting this PEM file.")
    @functools.wraps(command)
    def gather(
        servers: Sequence[str], api_key: str | None, tls: bool, tls_ca: Path | None, **others: Any
    ) -> None:
        command(remote=Remote(servers, api_key, tls, tls_ca, others.pop("model", None)), **others)

    return gather


def chosen_model(client: "Client", name: str | None) -> "ServerInfo":
    """A server with one model answers to any name, but --model is there to choose."""
    info = client.info(task="generate")
    if name and name not in (*info.served_model_names, *info.adapters):
        served = ", ".join([*info.served_model_names, *info.adapters])
        raise click.ClickException(f"--model is {name}, but the server has only {served}")
    return info
