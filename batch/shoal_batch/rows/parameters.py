"""Translates a row's parameters, which may have TGI's or OpenAI's names, to the client's."""

import re
import reprlib
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from shoal import InvalidRequestError
from shoal._for_batch import ALIASES
from shoal_proto import generation_pb2 as pb

# Options of the HTTP APIs that a plain row supports only with these values.
_FIXED = {"n": 1, "best_of": 1, "echo": False, "return_full_text": False}
_WITHOUT_EFFECT = ("stream", "stream_options", "user", "metadata", "store")
_NUMBERS = {
    descriptor.name: int if descriptor.type != descriptor.TYPE_DOUBLE else float
    for descriptor in pb.Parameters.DESCRIPTOR.fields
    if descriptor.type in (descriptor.TYPE_UINT32, descriptor.TYPE_UINT64, descriptor.TYPE_DOUBLE)
}


def native_parameters(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    parameters: dict[str, Any] = {}
    for name, value in pairs:
        if name in _FIXED and value != _FIXED[name]:
            raise bad_value(name, value, f"only an OpenAI line supports more than {_FIXED[name]!r}")
        if name in _FIXED or name in _WITHOUT_EFFECT or (name, value) == ("suffix", ""):
            continue
        if name in ("grammar", "response_format"):
            name, value = _grammar(name, value)
        if name == "logprobs" and type(value) is int:  # on /v1/completions it is a count
            set_once(parameters, "top_n_tokens", value)
            value = True
        name = ALIASES.get(name, name)
        if name in _NUMBERS and isinstance(value, str):
            value = _number(name, value)
        set_once(parameters, name, value)
    return parameters


def _grammar(name: str, value: object) -> tuple[str, Any]:
    match value:
        case {"type": "text"}:
            return "json_object", False
        case {"type": "regex", "value": pattern}:
            return "regex", pattern
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return "json_schema", schema
        case {"type": "json_schema", "value": {"schema": schema}}:
            return "json_schema", schema
        case {"type": "json" | "json_object" | "json_schema", "value": schema}:
            return "json_schema", schema
        case {"type": "json_object"}:
            return "json_object", True
    raise bad_value(name, value, "it must be a JSON schema, a JSON object or a regex, as over HTTP")


def _number(name: str, text: str) -> int | float:
    """Parses a number that was stored as text, with a decimal point or a decimal comma."""
    digits = unicodedata.normalize("NFKC", text).strip()
    # Refuse what may be a thousands separator. "1,000" is always ambiguous. "1.000" is ambiguous
    # only for an integer parameter, since a temperature, say, is never a thousand.
    grouped = "[.,]" if _NUMBERS[name] is int else ","
    if re.fullmatch(rf"[1-9]\d{{0,2}}({grouped}\d{{3}})+", digits):
        raise bad_value(
            name, text, "that mark may be for decimals or thousands, so write it without"
        )
    if not re.fullmatch(r"[+-]?(\d{1,30}[.,]?\d{0,30}|[.,]\d{1,30})([eE][+-]?\d{1,2})?", digits):
        raise bad_value(name, text, "it must be a plain number, like 1200 or 0.7")
    number = Decimal(digits.replace(",", "."))
    return int(number) if number == int(number) else float(number)


def bad_value(name: str, value: object, reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"{name} is {reprlib.repr(value)}: {reason}")


def set_once(fields: dict[str, Any], name: str, value: object) -> None:
    if fields.setdefault(name, value) is not value and fields[name] != value:
        raise bad_value(name, fields[name], f"it is given again as {reprlib.repr(value)}")
