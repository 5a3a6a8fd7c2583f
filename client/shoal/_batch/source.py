"""Turns the input's bytes into numbered lines of text."""

import codecs
import io
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO

from shoal._batch import BatchError

MAX_ROW_CHARACTERS = 16 * 2**20
# Replaces bytes that are invalid in the encoding. It is a lone surrogate, which cannot be sent, so
# the row that holds it fails.
_UNDECODABLE = "\udcff"
codecs.register_error("shoal.mark", lambda error: (_UNDECODABLE, error.end))

_BYTE_ORDER_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
# Control characters other than white space and the escape that colours a terminal's text.
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1a]")


@dataclass(frozen=True, slots=True)
class Record:
    """One row as a reader found it: a prompt or named fields, and an error if it is malformed."""

    line: int
    value: object = None
    error: str | None = None
    cells: Mapping[str, object] | None = None  # in a table: every cell as it was stored, by title


class Source:
    """A seekable file that can be read as text from its start any number of times.

    Every kind of line ending is read as a line feed. If the encoding was guessed, invalid bytes
    stop the job, since the guess may be wrong. If --encoding or a byte-order mark gave it, they
    fail only their own row.
    """

    def __init__(self, file: BinaryIO, encoding: str | None) -> None:
        start = file.read(4096)
        marked = next(
            (name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), None
        )
        self._guessed = not (marked or encoding)
        self._encoding = marked or encoding or _guess_encoding(start)
        try:
            self._text = io.TextIOWrapper(file, self._encoding, errors="shoal.mark")
        except LookupError:
            raise BatchError(f"--encoding {encoding} is unknown: try utf-8 or cp1252") from None
        self._refuse_binary(start)

    def pieces(self, size: int) -> Iterator[tuple[int, str]]:
        """Each line with its number, in pieces if it is longer than `size`."""
        self._text.seek(0)
        number, at_start = 1, True
        while piece := self._read(size):
            if self._guessed and _UNDECODABLE in piece:
                raise BatchError(
                    f"line {number} is not valid {self._encoding.upper()}, so the encoding is "
                    "in doubt. Name it with --encoding: Excel and Windows often write cp1252"
                )
            # Files that were joined with `cat` may have a byte-order mark where each one starts.
            yield number, piece.lstrip("\ufeff") if at_start else piece
            at_start = piece.endswith("\n")
            number += at_start

    def lines(self) -> Iterator[tuple[int, str]]:
        for number, line in self.pieces(MAX_ROW_CHARACTERS):
            if len(line) == MAX_ROW_CHARACTERS:
                raise too_long(number)
            yield number, line

    def _refuse_binary(self, start: bytes) -> None:
        """Text has next to no control characters, and most other files have many."""
        with suppress(UnicodeError):  # reading the lines will report that
            sample = start.decode(self._encoding, "shoal.mark")
            controls = len(_CONTROLS.findall(sample))
            undecodable = self._guessed and _UNDECODABLE in sample[:-1]  # the last may be cut off
            if controls >= max(8, len(sample) / 16) or (undecodable and "\0" in sample):
                raise BatchError(
                    "the input is not text, nor a Parquet, Arrow or xlsx file. "
                    "Convert it to CSV or JSON Lines"
                )

    def _read(self, size: int) -> str:
        try:
            return self._text.readline(size)
        except UnicodeError as error:  # some codecs raise without calling the error handler
            raise BatchError(f"the input is not {self._encoding}: {error}") from None


def too_long(line: int) -> BatchError:
    return BatchError(f"the row at line {line} exceeds {MAX_ROW_CHARACTERS:,} characters")


def _guess_encoding(start: bytes) -> str:
    """Tells UTF-16 from UTF-8 in a file that has no byte-order mark.

    In UTF-16, spaces, line endings and other ASCII characters are each paired with a zero byte.
    """
    pairs = [start[at : at + 2] for at in range(0, len(start) - 1, 2)]
    separators = sum(start.count(byte) for byte in b" \n\r")
    for encoding in ("utf-16-le", "utf-16-be"):
        wide = sum(pairs.count(character.encode(encoding)) for character in " \n\r")
        zeros = start[encoding == "utf-16-le" :: 2].count(0)
        if 2 * wide > separators or 2 * zeros > len(pairs) > 1:
            return encoding
    return "utf-8"
