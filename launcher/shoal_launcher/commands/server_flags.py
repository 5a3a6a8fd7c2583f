"""Gives other commands some of the flags of `shoal serve`, with their variables and their help."""

import functools
from collections.abc import Callable
from typing import Any

import click

from shoal_common.errors import StartupError
from shoal_launcher.commands.client_options import Callback
from shoal_launcher.commands.terminal import printable
from shoal_launcher.errors import LaunchError
from shoal_launcher.settings import checks
from shoal_launcher.settings.declarations import Settings
from shoal_launcher.settings.options import DEFAULTS, SETTINGS
from shoal_launcher.settings.repeats import StrictCommand


def command_with_settings(*fields: str, name: str) -> Callable[[Callback], click.Command]:
    """The function gets the flags as `settings`, and may end with a LaunchError."""
    options = [x.option(getattr(DEFAULTS, x.field)) for x in SETTINGS if x.field in fields]

    def decorate(function: Callback) -> click.Command:
        @functools.wraps(function)
        def run(**values: Any) -> None:
            settings = Settings(**{field: values.pop(field) for field in fields})
            try:
                function(settings=checks.validate_and_complete(settings), **values)
            except (LaunchError, StartupError) as error:
                raise click.ClickException(printable(str(error))) from None

        command = click.command(name, cls=StrictCommand)(run)
        command.params += options
        return command

    return decorate
