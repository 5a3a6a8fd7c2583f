"""Formats log lines, as text or JSON, in the same way in every process.

No message can pass itself off as another log line. In JSON, each record is one line. In text, line
breaks and terminal control characters are escaped, and each line of a traceback is indented behind
a `|`.
"""

import json
import logging
import os
import sys
from datetime import UTC, datetime
from typing import Any, TextIO

from shoal_launcher.errors import LaunchError
from shoal_launcher.settings.declarations import Settings

_PACKAGES = ("shoal_launcher", "shoal_router", "shoal_shard")
_LEVELS = {
    "trace": logging.DEBUG,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "critical": logging.CRITICAL,
    "off": logging.CRITICAL,
}
_STANDARD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


class JsonFormatter(logging.Formatter):
    """A record's `extra` fields are kept, and may override the process's role and rank."""

    def __init__(self, role: str, rank: int | None) -> None:
        super().__init__()
        self._origin = {"role": role, "rank": rank}

    def entry(self, record: logging.LogRecord) -> dict[str, Any]:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {
            "timestamp": moment.replace("+00:00", "Z"),
            "level": record.levelname,
            **self._origin,
            "request_id": None,
            "target": record.name,
            "message": record.getMessage(),
        }
        entry |= {k: v for k, v in vars(record).items() if k not in _STANDARD_ATTRIBUTES}
        if record.exc_info:
            entry["detail"] = self.formatException(record.exc_info)
        return entry

    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(self.entry(record), default=str)


class TextFormatter(JsonFormatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = self.entry(record)
        origin = entry["role"] if entry["rank"] is None else f"{entry['role']} {entry['rank']}"
        request = f"[{entry['request_id']}] " if entry["request_id"] else ""
        first = f"{entry['timestamp']} {entry['level']:<7} {origin}: {request}{entry['message']}"
        detail = [f"    | {line}" for line in entry.get("detail", "").splitlines()]
        return "\n".join(map(_escape, [first, *detail]))


def _escape(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def wants_json(settings: Settings) -> bool:
    disabled = os.environ.get("JSON_OUTPUT_DISABLE", "").lower() in ("1", "true")
    return settings.json_output and not disabled


def parse_level(text: str) -> int:
    """Parses a level's name, or a TGI filter such as `info,text_generation_router=debug`.

    A filter is reduced to the most verbose level that it names.
    """
    directives = [directive.lower().rpartition("=") for directive in text.split(",")]
    # A directive that has no `=` and is not a level names one of TGI's modules: skip it.
    names = [name.strip() for _, equals, name in directives if equals or name.strip() in _LEVELS]
    if not names or not all(name in _LEVELS for name in names):
        raise LaunchError(f"--log-level {text} is not known: use debug, info, warning or error")
    return min(_LEVELS[name] for name in names)


def configure(settings: Settings, role: str, rank: int | None) -> None:
    """Sends logs to stdout, as TGI does. A fatal error (CRITICAL) goes to stderr instead."""
    formatter = (JsonFormatter if wants_json(settings) else TextFormatter)(role, rank)
    # The launcher must not redirect its stdout, because its children inherit it.
    stdout = sys.stdout if role == "launcher" else _claim_stdout()
    ordinary, fatal = logging.StreamHandler(stdout), logging.StreamHandler(sys.stderr)
    ordinary.addFilter(lambda record: record.levelno < logging.CRITICAL)
    fatal.setLevel(logging.CRITICAL)
    for handler in (ordinary, fatal):
        handler.setFormatter(formatter)
    logging.basicConfig(handlers=[ordinary, fatal], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    level = parse_level(settings.log_level)
    logging.getLogger().setLevel(max(level, logging.WARNING))
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(level)


def _claim_stdout() -> TextIO:
    """Returns a stream to stdout for log records, and redirects all other output to stderr."""
    stream = os.fdopen(os.dup(1), "w", errors="backslashreplace")
    os.dup2(2, 1)
    return stream
