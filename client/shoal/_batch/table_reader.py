"""Reads CSV and TSV as spreadsheets and people write them.

The header is the first line that names the prompt's column when it is split at one of the known
separators, and that separator is then used for the whole table. Lines above the header are taken
for a title, and skipped.
"""

import csv
import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice

from shoal._batch import BatchError
from shoal._batch.source import MAX_ROW_CHARACTERS, Record, Source

_SEARCHED_LINES = 50
_SEPARATORS = ",;\t|"
_ONE_COLUMN = "\x1f"  # the separator for a one-column table: a character that text does not use


@dataclass(frozen=True)
class TableHeader:
    line: int
    separator: str
    names: list[str]


def field_name(name: str) -> str:
    """Makes "Max new tokens " and "max_new_tokens" the same name."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def clean(text: str) -> str:
    """Strips outer whitespace and normalises to NFC, since editors change both invisibly."""
    return unicodedata.normalize("NFC", text.strip())


def find_header(source: Source, wanted: Collection[str]) -> TableHeader | None:
    """Finds the header among the first lines. `wanted` are the names of a prompt column."""
    lines = [
        (number, line) for number, line in _first_lines(source) if line.strip(_SEPARATORS + " \n")
    ]
    headers = [_as_header(number, line, wanted) for number, line in lines]
    for header, following in zip(headers, [*headers[1:], None], strict=False):
        if header:
            # A lone "Prompt" directly above a header of several columns is a title.
            is_title = following and len(header.names) == 1 and len(following.names) > 1
            return following if is_title else header
    return None


def read_table(source: Source, wanted: Collection[str], *, is_csv: bool) -> Iterator[Record]:
    """Yields a record for each row under the header.

    `is_csv` means that the file is known to follow CSV's quoting rules, whatever its separator.
    """
    header = find_header(source, wanted)
    if header is None:
        top = (line.strip() for _, line in _first_lines(source))
        # For the message: the first line with a separator, or else the first that is not blank.
        likeliest = max(top, key=lambda t: (any(map(t.count, _SEPARATORS)), bool(t)), default="")
        if not likeliest:
            return
        raise BatchError(
            f"no column is named {' or '.join(wanted)}: the table begins {likeliest[:200]!r}. "
            "Name the prompts' column with --column, or pass --format text if there is no header"
        )
    for line, cells in _split_rows(source, header, is_csv):
        if cells is None:
            yield Record(line, error='a quote inside a quoted cell must be doubled: ""')
            continue
        cells = _without_trailing_blanks([clean(cell) for cell in cells])
        if not cells or cells == ["```"] or _is_repeated_header(header, cells):
            continue
        error = None
        if len(cells) > len(header.names):
            error = (
                f"has {len(cells)} cells but the header has {len(header.names)}: "
                f"put quotes around a cell that contains {header.separator!r}"
            )
            del cells[1:]  # the later cells may be in the wrong columns
        named = zip(header.names, cells, strict=False)
        yield Record(line, tuple((name, cell) for name, cell in named if cell), error)


def _first_lines(source: Source) -> list[tuple[int, str]]:
    return list(islice(source.pieces(2**16), _SEARCHED_LINES))


def _as_header(number: int, line: str, wanted: Collection[str]) -> TableHeader | None:
    found = []
    for separator in _SEPARATORS:
        cells = next(csv.reader([line.rstrip("\n")], delimiter=separator, skipinitialspace=True))
        names = [field_name(cell) for cell in cells]
        if any(name in wanted for name in names):
            separates = separator if len(names) > 1 else _ONE_COLUMN
            found.append(TableHeader(number, separates, _without_trailing_blanks(names)))
    return max(found, key=lambda header: len(header.names), default=None)


def _split_rows(
    source: Source, header: TableHeader, is_csv: bool
) -> Iterator[tuple[int, list[str] | None]]:
    """Yields each row's first line number and its cells, or None if its quoting is broken."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    taken: list[tuple[int, str]] = []

    def lines() -> Iterator[str]:
        for numbered in islice(source.lines(), header.line, None):
            taken.append(numbered)
            yield numbered[1]

    reader = csv.reader(lines(), delimiter=header.separator, skipinitialspace=True, strict=True)
    while True:
        taken.clear()
        cells: list[str] | None
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if len(taken) > 1:
                raise BatchError(
                    f"line {taken[0][0]} opens a quote that is not closed where a cell ends, so "
                    "the rows below are in doubt. Quote the whole cell, and double each quote in it"
                ) from None
            # In TSV and one-column files, people write quotes literally: "Hello" she said.
            literal = header.separator in ("\t", _ONE_COLUMN)
            cells = taken[0][1].split(header.separator) if literal else None
        if header.separator == "\t" and len(taken) > 1 and not is_csv:
            _refuse_if_each_is_a_row(taken, header)
        yield taken[0][0], cells


def _refuse_if_each_is_a_row(lines: list[tuple[int, str]], header: TableHeader) -> None:
    """Stops the job if a quoted cell spans lines that each look like a complete row.

    Many programs write TSV without quoting, and a stray quote would then merge several rows.
    """
    if all(line.count("\t") == len(header.names) - 1 > 0 for _, line in lines):
        raise BatchError(
            f"lines {lines[0][0]} to {lines[-1][0]} may be one row with a quoted cell, or a row "
            "each. Pass --format csv for the first; for the second, mend the stray quotes"
        )


def _is_repeated_header(header: TableHeader, cells: list[str]) -> bool:
    """Whether this is the header again, as in files that were joined."""
    return len(cells) == len(header.names) > 1 and all(
        field_name(cell) == name for cell, name in zip(cells, header.names, strict=True)
    )


def _without_trailing_blanks(cells: list[str]) -> list[str]:
    while cells and not cells[-1]:
        cells.pop()
    return cells
