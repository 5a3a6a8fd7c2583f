"""What a setting's declaration is made of: who reads it, and which values it takes."""

import enum
import math
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import click


class Role(enum.Flag):
    """The commands that take a flag. The launcher passes on those that a child takes too."""

    LAUNCHER = enum.auto()
    ROUTER = enum.auto()
    SHARD = enum.auto()


@dataclass(frozen=True)
class Flag:
    """Makes a field of `Settings` a flag, an environment variable and a line of the reference."""

    roles: Role
    type: Any  # one of click's types; `bool` is a switch
    help: str = ""  # an ignored flag may leave this out: see `description`
    _: KW_ONLY
    name: str | None = None  # where it is not the field's
    short: str | None = None
    metavar: str | None = None
    variables: tuple[str, ...] | None = None  # where not just the name in upper case
    own: bool = False  # neither TGI's nor torchrun's, so its variable begins with SHOAL_
    unset: str = ""  # what happens without it, in words
    secret: bool = False  # reaches children through the environment
    hidden: bool = False  # only the launcher gives it
    ignored: str | None = None  # why `shoal serve` accepts this flag but does nothing with it

    @property
    def description(self) -> str:
        """The text for `--help` and docs/flags.md."""
        return self.help or f"Ignored: {self.ignored}"


class Number(click.FloatRange):
    """A range that refuses NaN and infinity, which click's own lets through."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


class ListOf(click.types.StringParamType):
    """Items given by repeating the flag, with commas, or both."""

    name = "list"
    envvar_list_splitter = ","

    def __init__(self, item: Any) -> None:
        self.item = item

    def split(
        self, ctx: click.Context, param: click.Parameter, values: tuple[str, ...]
    ) -> tuple[Any, ...]:
        parts = (part.strip() for value in values for part in value.split(","))
        return tuple(self.item.convert(part, param, ctx) for part in parts if part)


TEXT = click.STRING
COUNT = click.IntRange(min=0)
POSITIVE = click.IntRange(min=1)
PORT = click.IntRange(0, 65535)
SECONDS = Number(min=0, max=1_000_000, min_open=True)
FRACTION = Number(min=0, max=1, min_open=True)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)
