"""Reads the whole input into a temporary database, before any request is sent.

This way, a problem with the input is found before any work is done, and the rows can be counted and
hashed first. The job is also unaffected if the file changes while it runs, and standard input can
be read more than once. The database is on disk, so memory does not grow with the input.

Invariants: ids are unique, and the digest depends only on the parsed rows, not on the file's format
or encoding.
"""

import hashlib
import json
import re
import shutil
import sqlite3
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from shoal._batch import BatchError
from shoal._batch.json_reader import first_line, read_json, read_lines
from shoal._batch.rows import Row, RowParser
from shoal._batch.source import Record, Source
from shoal._batch.table_reader import clean, find_header, read_table

_FORMATS = {".csv": "csv", ".tsv": "tsv", ".json": "json", ".jsonl": "json", ".ndjson": "json"}
_LOOKS_LIKE_JSON = re.compile(r'\{\s*("|$)|\[\s*([{"]|\]?$)')


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    format: str | None = None  # text, json, jsonl, csv or tsv
    encoding: str | None = None
    column: str | None = None
    id_column: str | None = None
    ignore_column: tuple[str, ...] = ()


class Rows:
    """The input's parsed rows, which can be iterated any number of times."""

    def __init__(self, database: sqlite3.Connection, rows: Iterator[Row]) -> None:
        self._database = database
        self.count = 0
        self.notes: list[str] = []
        self.has_ids = self.any_usable = False
        database.execute("CREATE TABLE rows (number INTEGER PRIMARY KEY, id UNIQUE, line, fields)")
        digest = hashlib.sha256()
        for row in rows:
            self.count += 1
            self.has_ids |= row.id is not None
            self.any_usable |= row.error is None
            content = [row.id, row.prompt, row.parameters, row.model]
            digest.update(json.dumps(content, sort_keys=True).encode() + b"\n")
            self._insert(row, json.dumps([*content, row.error]))
        self.digest = digest.hexdigest()

    def __iter__(self) -> Iterator[Row]:
        query = "SELECT number, line, fields FROM rows ORDER BY number"
        for number, line, fields in self._database.execute(query):
            row = Row(line, *json.loads(fields))
            if row.id is None:
                row.id = self._default_id(number)
            yield row

    def _insert(self, row: Row, fields: str) -> None:
        key = None if row.id is None else _key(row.id)
        try:
            self._database.execute(
                "INSERT INTO rows VALUES (?, ?, ?, ?)", (self.count, key, row.line, fields)
            )
        except sqlite3.IntegrityError:
            raise BatchError(
                f"lines {self._line_of(row.id)} and {row.line} both have the id {row.id!r}. Make "
                "the ids unique, or choose another field with --id-column"
            ) from None

    def _default_id(self, number: int) -> str | int:
        """For a row with no id: its number, or an unused `row-N` if other rows have ids."""
        if not self.has_ids:
            return number
        candidate = f"row-{number}"
        while self._line_of(candidate):
            candidate += "+"
        return candidate

    def _line_of(self, row_id: object) -> int | None:
        query = "SELECT line FROM rows WHERE id = ?"
        found = self._database.execute(query, (_key(row_id),)).fetchone()
        return int(found[0]) if found else None


@contextmanager
def read_rows(path: Path | None, options: InputOptions) -> Iterator[Rows]:
    """Reads and checks the input. A `path` of None means standard input."""
    parser = RowParser(options.column, options.id_column, options.ignore_column)
    database = sqlite3.connect("")  # an empty name makes a temporary file, deleted on close
    try:
        try:
            with ExitStack() as stack:
                source = Source(_open_seekable(path, stack), options.encoding)
                suffix = path.suffix.lower() if path else ""
                records = _records(source, suffix, options, parser.prompt_fields)
                rows = Rows(database, map(parser.row, records))
        except (OSError, sqlite3.OperationalError) as error:
            raise BatchError(
                f"cannot read the input into a temporary file: {error}. "
                "If the disk is full, set TMPDIR to another"
            ) from None
        _check_and_annotate(rows, parser, options)
        yield rows
    finally:
        database.close()


def _check_and_annotate(rows: Rows, parser: RowParser, options: InputOptions) -> None:
    """Raises if no row is usable, and adds notes on which fields were used or ignored."""
    if not rows.count:
        raise BatchError("the input has no prompts")
    if used := ", ".join(sorted(parser.used)):
        rows.notes.append(f"Parameters in the input: {used} (--ignore-column leaves one out)")
    if not rows.any_usable:
        first = next(iter(rows))
        reason = f"no row can be used. Line {first.line}: {first.error}"
        raise BatchError(". ".join([reason, *rows.notes]))
    if options.id_column and not rows.has_ids:
        raise BatchError(f"no row has the field {options.id_column!r} that --id-column names")
    if ignored := ", ".join(sorted(parser.ignored)):
        rows.notes.append(f"Ignored in the input: {ignored}")


def _open_seekable(path: Path | None, stack: ExitStack) -> BinaryIO:
    file = stack.enter_context(path.open("rb")) if path else sys.stdin.buffer
    if path and file.seekable():
        return file
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(file, copy)
    copy.seek(0)
    return copy


def _records(
    source: Source, suffix: str, options: InputOptions, prompt_fields: tuple[str, ...]
) -> Iterator[Record]:
    match options.format or _FORMATS.get(suffix) or _detect_format(source, options, prompt_fields):
        case "json":
            return read_json(source)
        case "jsonl":
            return read_lines(source)
        case "csv" | "tsv" as form:
            return read_table(source, prompt_fields, is_csv=form == "csv")
    return (Record(number, text) for number, line in source.lines() if (text := clean(line)))


def _detect_format(source: Source, options: InputOptions, prompt_fields: tuple[str, ...]) -> str:
    """Chooses the format from the content, when neither --format nor the file's name gives it."""
    if _LOOKS_LIKE_JSON.match(first_line(source)):
        return "json"
    if options.column:
        # "tsv" detects the separator and, unlike "csv", does not assume CSV quoting.
        return "tsv"
    header = find_header(source, prompt_fields)
    if header is None:
        return "text"
    if (
        header.line == 1
        and len(header.names) > 1
        and (header.separator == "\t" or "id" in header.names)
    ):
        return "tsv"
    raise BatchError(
        f"line {header.line} may be a prompt or a table's header. "
        "Say which with --format text or --format csv"
    )


def _key(row_id: object) -> str:
    """The key for uniqueness. 1 and "1" are equal, since most readers of the output merge them."""
    return ascii(str(row_id))
