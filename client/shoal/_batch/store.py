"""Writes a job's two files: the output and the job file. docs/batch.md gives their format.

These invariants hold even if the process is killed or a write fails:
- The output holds the job's first rows in order, followed by at most one partly written line.
- A row that finished before an earlier one is kept in the job file until it is in the output.
- If the output is not empty, the job file says which input, settings and model produced it.
- Nothing is changed until the output is locked and both files are known to belong to this job.
"""

import fcntl
import json
import os
import secrets
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any, BinaryIO

from shoal._batch import BatchError
from shoal._window import InOrder

FORMAT, VERSION = "shoal-batch", 1
_SYNC_SECONDS = 1.0
# The job file is compacted once it holds this many rows that are already in the output.
_MAX_STALE_ENTRIES = 4096
# JSON allows these in a string, but some readers end a line at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}

RowResult = dict[str, Any]


@dataclass
class Tally:
    """Counts over finished rows, for the progress bar and the summary."""

    rows: int = 0
    failed: int = 0
    cut_short: int = 0  # answers that stopped at their limit of new tokens
    generated_tokens: int = 0
    first_error: str | None = None

    def count(self, result: RowResult) -> None:
        self.rows += 1
        self.failed += "error" in result
        self.cut_short += result.get("finish_reason") == "length"
        self.generated_tokens += result.get("generated_tokens", 0)
        self.first_error = self.first_error or result.get("error")


class Store:
    """A job's results on disk.

    Get one from `open_store`. Call `begin`, then `put` for each row for which `has` is false, and
    then `finish`.
    """

    def __init__(self, path: Path, output: BinaryIO, job: Mapping[str, Any]) -> None:
        self._path, self._output = path, output
        self._job_path = path.with_name(f"{path.name}.job")
        self._job_file: BinaryIO | None = None
        self._header = {"format": FORMAT, "version": VERSION, **job}
        self._stored_model: Mapping[str, Any] = {}
        self._order: InOrder[RowResult] = InOrder()
        self._complete_bytes = 0
        self._entries = 0
        self._synced = monotonic()
        self.tally = Tally()

    def has(self, index: int) -> bool:
        return index < self._order.next or index in self._order.held

    @property
    def written(self) -> int:
        return self._order.next

    def load(self, ids: Iterable[object]) -> None:
        """Reads what an earlier run left, and refuses it unless it belongs to this job."""
        stored, early = self._read_job_file()
        empty = os.fstat(self._output.fileno()).st_size == 0
        if stored is None:
            if empty:
                return
            raise BatchError(
                f"{self._path} exists, and there is no {self._job_path.name} beside it to show "
                "that shoal batch wrote it. Choose another --output, or remove the file"
            )
        changes = _changes(stored["settings"], self._header["settings"])
        if stored["input"] != self._header["input"]:
            changes.insert(0, "the input's rows have changed")
        if changes and empty:
            return
        self._refuse(changes)
        self._stored_model = stored["model"]
        self._read_output(iter(ids))
        self._order.held = {at: result for at, result in early.items() if not self.has(at)}
        for result in self._order.held.values():
            self.tally.count(result)

    def begin(self, model: Mapping[str, Any]) -> None:
        """Checks that the model is the earlier run's, and drops any partly written last line."""
        if changes := _changes(self._stored_model, model):
            if self.written:
                self._refuse(changes)
            self._order, self.tally = InOrder(), Tally()
        self._header["model"] = model
        with self._writing():
            self._output.truncate(self._complete_bytes)
            self._rewrite_job_file()
            self._write_ready()

    def put(self, index: int, result: RowResult) -> None:
        """Writes a result to the output, or to the job file if an earlier row is unfinished."""
        assert self._job_file is not None
        self._order.held[index] = result
        with self._writing():
            if index > self._order.next:
                _append(self._job_file, _line({"index": index, "result": result}))
                self._entries += 1
            self._write_ready()
            if self._entries > len(self._order.held) + _MAX_STALE_ENTRIES:
                self._rewrite_job_file()
            elif monotonic() > self._synced + _SYNC_SECONDS:
                os.fsync(self._output.fileno())
                os.fsync(self._job_file.fileno())
                self._synced = monotonic()
        self.tally.count(result)

    def finish(self) -> None:
        with self._writing():
            self._rewrite_job_file()

    def close(self) -> None:
        if self._job_file is not None:
            self._job_file.close()

    def _write_ready(self) -> None:
        _append(self._output, b"".join(map(_line, self._order.release())))

    def _rewrite_job_file(self) -> None:
        """Atomically replaces the job file with one that drops the rows now in the output."""
        # Rows must be on disk in the output before they are dropped from the job file.
        os.fsync(self._output.fileno())
        entries = [{"index": at, "result": result} for at, result in self._order.held.items()]
        temporary = self._job_path.with_name(f".shoal-{secrets.token_hex(6)}.tmp")
        with ExitStack() as on_failure:
            # The job file holds answers too, so it gets the output's permissions.
            mode = stat.S_IMODE(os.fstat(self._output.fileno()).st_mode)
            descriptor = os.open(
                temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, mode
            )
            file = on_failure.enter_context(os.fdopen(descriptor, "ab", buffering=0))
            on_failure.callback(temporary.unlink, missing_ok=True)
            _append(file, b"".join(map(_line, [self._header, *entries])))
            os.fsync(descriptor)
            temporary.replace(self._job_path)
            on_failure.pop_all()
        self.close()
        self._job_file, self._entries = file, len(entries)

    def _read_job_file(self) -> tuple[RowResult | None, dict[int, RowResult]]:
        """The header, or None if there is no job file, and the results that it holds, by index."""
        if not self._job_path.exists():
            return None, {}
        with self._job_path.open("rb") as file:
            header = _parse(file.readline(2**24))
            if header.get("format") == FORMAT and header.get("version") != VERSION:
                raise BatchError(
                    f"{self._job_path} has format version {header.get('version')}, and this Shoal "
                    f"reads version {VERSION}. Upgrade Shoal, or choose another --output"
                )
            parts = (header.get(part) for part in ("input", "settings", "model"))
            if header.get("format") != FORMAT or not all(isinstance(p, dict) for p in parts):
                raise BatchError(
                    f"{self._job_path} is in the way, and is not a job file. "
                    "Choose another --output, or remove the file"
                )
            # A partly written entry is skipped, and its row is run again.
            entries = (_parse(line) for line in file)
            return header, {
                entry["index"]: entry["result"]
                for entry in entries
                if isinstance(entry.get("index"), int) and _is_result(entry.get("result"))
            }

    def _read_output(self, ids: Iterator[object]) -> None:
        """Counts the output's complete rows, checking each id against the input's."""
        with os.fdopen(os.dup(self._output.fileno()), "rb") as file:
            file.seek(0)
            for line in file:
                row_id = next(ids, None)
                if row_id is not None and not line.endswith(b"\n") and _begins_row(line, row_id):
                    return
                result = _parse(line)
                if not (_is_result(result) and result["id"] == row_id and line.endswith(b"\n")):
                    raise BatchError(
                        f"line {self.written + 1} of {self._path} is not what this job wrote "
                        "there: the file was edited or replaced. Choose another --output, or "
                        "delete that line and all below it"
                    )
                self.tally.count(result)
                self._order.next += 1
                self._complete_bytes += len(line)

    def _refuse(self, changes: list[str]) -> None:
        if changes:
            raise BatchError(
                f"{self._path} holds the results of a different job: {'; '.join(changes)}. "
                "Choose another --output, or remove the file to start again"
            )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BatchError(
                f"cannot write {self._path}: {error.strerror}. What is written is safe: "
                "make room, and run the same command again"
            ) from None


@contextmanager
def open_store(path: Path, job: Mapping[str, Any], ids: Iterable[object]) -> Iterator[Store]:
    if path.exists() and not path.is_file():
        raise BatchError(f"{path} is not a regular file, which a job needs in order to resume")
    with ExitStack() as stack:
        try:
            output = stack.enter_context(path.open("a+b", buffering=0))
            fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
            store = Store(path.resolve() if path.is_symlink() else path, output, job)
            stack.callback(store.close)
            store.load(ids)
        except BlockingIOError:
            raise BatchError(f"another shoal batch is writing {path} right now") from None
        except OSError as error:
            raise BatchError(f"cannot open {error.filename or path}: {error.strerror}") from None
        yield store


def _line(value: object) -> bytes:
    text = json.dumps(value, ensure_ascii=False)
    if not text.isascii():
        text = text.translate(_LINE_BREAKS)
    return text.encode(errors="backslashreplace") + b"\n"


def _parse(line: bytes) -> RowResult:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _is_result(value: object) -> bool:
    match value:
        case {"id": str() | int(), "error": str()}:
            return True
        case {"id": str() | int(), "generated_text": str(), "generated_tokens": int()}:
            return True
    return False


def _begins_row(partial: bytes, row_id: object) -> bool:
    """Whether `partial` could be the start of the output line for this row."""
    start = _line({"id": row_id}).removesuffix(b"}\n") + b", "
    return start.startswith(partial.rstrip(b"\0")[: len(start)])  # a power cut can leave zeros


def _append(file: BinaryIO, data: bytes) -> None:
    while data:
        data = data[file.write(data) :]


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    def show(value: object) -> str:
        return "unset" if value is None else json.dumps(value, ensure_ascii=False)[:80]

    return [
        f"{name} was {show(before.get(name))} and is now {show(now.get(name))}"
        for name in sorted({*before, *now})
        if before.get(name) != now.get(name)
    ]
