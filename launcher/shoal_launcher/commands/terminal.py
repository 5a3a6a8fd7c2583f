"""Text that is safe to show in a terminal."""

import re

import click

_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """The text without the control characters that could command a terminal."""
    return _TERMINAL_CONTROLS.sub("", text)


def note(text: str) -> None:
    """Prints a remark to standard error, because standard output carries only answers."""
    click.secho(printable(text), err=True, dim=True)
