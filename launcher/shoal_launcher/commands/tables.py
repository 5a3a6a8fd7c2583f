"""Tables, sizes and times, as the commands print them."""

from collections.abc import Sequence

import click

from shoal_launcher.commands.terminal import printable

_UNITS = (("day", 86_400), ("hour", 3_600), ("minute", 60), ("second", 1))


def print_table(rows: Sequence[Sequence[str]], numbers: Sequence[int] = ()) -> None:
    """`numbers` are the columns that align to the right. No cell is cut or wrapped."""
    cells = [[" ".join(printable(cell).split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            (cell.rjust if index in numbers else cell.ljust)(widths[index])
            for index, cell in enumerate(row)
        )
        click.echo("   ".join(padded).rstrip())


def size_text(size: int | None) -> str:
    if size is None:
        return "-"
    if size >= 999.5e6:
        return f"{size / 1e9:.2f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 999.5e3 else f"{size / 1e3:.0f} kB"


def duration_text(seconds: float) -> str:
    unit, length = next((x for x in _UNITS if seconds >= x[1]), _UNITS[-1])
    count = max(0, round(seconds / length))
    return f"{count} {unit}{'' if count == 1 else 's'}"
