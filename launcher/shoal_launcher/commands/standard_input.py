"""Reads standard input as text, for as long as its writer takes."""

import io
import os
import select
import stat
import sys
from collections.abc import Iterator

import click

from shoal_launcher.commands.terminal import note

_QUIET_SECONDS = 1  # before saying what the command is waiting for


def is_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def lines() -> Iterator[str]:
    """Yields each line as it comes, with its ending."""
    if sys.stdin is None:
        return
    if (descriptor := _descriptor()) is not None:
        os.set_blocking(descriptor, True)  # or a pause in the text would pass for its end
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            yield line.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise click.ClickException(
                f"line {number} of standard input is not UTF-8 text: convert it, as with iconv"
            ) from None


def whole_text() -> str:
    return "".join(lines()).rstrip("\r\n")


def text_beside_a_prompt() -> str:
    """The text for a command that was given a prompt too, and did not ask for standard input."""
    if is_terminal():
        return ""
    if (descriptor := _descriptor()) is not None:
        if stat.S_ISREG(os.fstat(descriptor).st_mode) and os.lseek(descriptor, 0, os.SEEK_CUR):
            # It belongs to a loop in the shell: while read ...; done < FILE
            note("[Standard input is a partly read file, and is left alone. To read it, add -.]")
            return ""
        if not select.select([descriptor], [], [], _QUIET_SECONDS)[0]:
            note("[Waiting for standard input. To skip it, add </dev/null.]")
    return whole_text()


def _descriptor() -> int | None:
    try:
        return None if sys.stdin is None else sys.stdin.fileno()
    except io.UnsupportedOperation:  # it is in memory
        return None
