"""The two entry points that the package installs: `shoal` and `text-generation-launcher`."""

from collections import UserDict
from pkgutil import resolve_name
from typing import Any

import click

from shoal_launcher.commands.version import with_version

_COMMANDS = {
    "serve": "serve:serve",
    "router": "router:router",
    "shard": "shard:shard",
    "fit": "fit:fit",
    "pull": "downloads:pull",
    "list": "downloads:list_downloads",
    "ps": "ps:ps",
    "generate": "client:generate",
    "chat": "client:chat",
    "batch": "batch:batch",
    "bench": "bench:bench",
}


class _ImportedOnUse(UserDict[str, Any]):
    """Importing every command would take as long as a short one runs."""

    def __getitem__(self, name: str) -> Any:
        return resolve_name(f"shoal_launcher.commands.{self.data[name]}")


@click.group(
    commands=_ImportedOnUse(_COMMANDS), context_settings={"help_option_names": ["-h", "--help"]}
)
@with_version
def shoal() -> None:
    """Serve a language model, or talk to one that is being served."""


def text_generation_launcher() -> None:
    from shoal_launcher.commands.serve import tgi_launcher

    tgi_launcher()
