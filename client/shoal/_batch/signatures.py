"""Recognises the files that are not text, by their first bytes."""

import re
from contextlib import suppress
from typing import BinaryIO
from zipfile import BadZipFile, ZipFile

from shoal._batch import BatchError

_TABLES = {
    rb"PAR1[\x00-\x1f]": "parquet",
    rb"ARROW1\0\0": "arrow",
    rb"\xff\xff\xff\xff...\0": "arrow",  # a stream: a marker, then its schema's length
}
_UNREADABLE = {
    rb"PK\x03\x04": "a zip archive, or a document other than a whole xlsx workbook: "
    "unpack it, or save it as CSV",
    rb"\xd0\xcf\x11\xe0": "an old or encrypted Office document: save it as CSV or plain xlsx",
    rb"\{\\rtf": "rich text: save it as plain text",
    rb"\x1f\x8b": "compressed: pipe it through zcat",
    rb"\xfd7zXZ\0": "compressed: pipe it through xzcat",
    rb"BZh[1-9]1AY&SY": "compressed: pipe it through bzcat",
    rb"\x28\xb5\x2f\xfd": "compressed: pipe it through zstdcat",
    rb"SQLite format 3\0": "an SQLite database: export a table from it as CSV",
    rb"\x89PNG|\xff\xd8\xff": "an image",
    rb"%PDF-\d": "a PDF document",
}


def binary_format(file: BinaryIO) -> str | None:
    """Returns "parquet", "arrow" or "xlsx", or None if the file may be text.

    Any other format that is recognised stops the job.
    """
    start = file.read(16)
    try:
        if start.startswith(b"PK\x03\x04") and _is_workbook(file):
            return "xlsx"
    finally:
        file.seek(0)
    for signature, what in _UNREADABLE.items():
        if re.match(signature, start):
            raise BatchError(f"the input is not text. It is {what}")
    return next((form for mark, form in _TABLES.items() if re.match(mark, start, re.DOTALL)), None)


def _is_workbook(file: BinaryIO) -> bool:
    with suppress(BadZipFile), ZipFile(file) as archive:
        return any(re.fullmatch(r"xl/workbook\w*\.xml", name) for name in archive.namelist())
    return False
