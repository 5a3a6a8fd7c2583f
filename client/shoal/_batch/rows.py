"""Parses a record into a row: an id, a prompt and parameters, or else an error."""

import re
import reprlib
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from typing import Any

from shoal._batch.source import Record
from shoal._batch.table_reader import field_name
from shoal._errors import InvalidRequestError
from shoal._requests import Parameters, check_parameters, to_wire
from shoal_proto import generation_pb2 as pb

PROMPT_FIELDS = ("prompt", "inputs", "messages")
_ID_FIELDS = ("id", "custom_id")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_OPENAI_URLS = ("/v1/completions", "/v1/chat/completions")

_ALIASES = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "stop_sequences": "stop",
    "logprobs": "details",
    "top_logprobs": "top_n_tokens",
    "decoder_input_details": "prompt_logprobs",
}
# Options of the HTTP APIs that a batch supports only with these values.
_FIXED = {"n": 1, "best_of": 1, "echo": False, "return_full_text": False, "suffix": ""}
_WITHOUT_EFFECT = ("stream", "stream_options", "user", "metadata", "store")
_PARAMETERS = {*Parameters.__annotations__, *_ALIASES, "grammar", "response_format"}
_NUMBERS = {
    descriptor.name: int if descriptor.type != descriptor.TYPE_DOUBLE else float
    for descriptor in pb.Parameters.DESCRIPTOR.fields
    if descriptor.type in (descriptor.TYPE_UINT32, descriptor.TYPE_UINT64, descriptor.TYPE_DOUBLE)
}
_MAX_LISTED_NAMES = 20

_name = lru_cache(maxsize=256)(field_name)


@dataclass(slots=True)
class Row:
    line: int
    id: str | int | None = None
    prompt: Any = None
    parameters: dict[str, Any] = field(default_factory=dict)
    model: str | None = None  # the `model` of an OpenAI batch line, which may name an adapter
    error: str | None = None


class RowParser:
    """Turns records into rows.

    It collects the names of the fields that it `used` as parameters and of those that it `ignored`,
    for the notes shown to the user.
    """

    def __init__(self, column: str | None, id_column: str | None, skipped: Iterable[str]) -> None:
        self._skipped = set(map(field_name, skipped))
        self.prompt_fields = (field_name(column),) if column else PROMPT_FIELDS
        self._id_fields = (field_name(id_column),) if id_column else _ID_FIELDS
        self.used: set[str] = set()
        self.ignored: set[str] = set()

    def row(self, record: Record) -> Row:
        row = Row(record.line)
        try:
            fields = self._fields(record.value)
            row.id = _id(_pop_one(fields, self._id_fields)[1])
            if record.error is None:
                self._fill(row, fields)
        except InvalidRequestError as error:
            row.error = str(error)
        error_text = record.error or row.error
        return Row(row.line, row.id, error=error_text) if error_text else row

    def _fields(self, value: object) -> dict[str, Any]:
        if not isinstance(value, dict | tuple):  # a tuple is a table row of (name, cell) pairs
            return {self.prompt_fields[0]: value}
        fields: dict[str, Any] = {}
        for key, item in value.items() if isinstance(value, dict) else value:
            if item is None or not (name := _name(key)) or name in self._skipped:
                continue
            if name in _PARAMETERS or name in self.prompt_fields or name in self._id_fields:
                _set_once(fields, name, item)
            else:
                fields[name] = item
        return fields

    def _fill(self, row: Row, fields: dict[str, Any]) -> None:
        """Sets the row's prompt and parameters, from an OpenAI batch line or from plain fields."""
        nested: list[tuple[str, Any]] = []
        if "body" in fields and "body" not in self.prompt_fields and "url" in fields:
            if fields["url"] not in _OPENAI_URLS:
                raise _bad("url", fields["url"], f"it must be {' or '.join(_OPENAI_URLS)}")
            fields = _object("body", fields["body"])
            row.model = str(fields.pop("model", "")) or None
            row.prompt = self._prompt(fields)
            nested += fields.items()
        else:
            row.prompt = self._prompt(fields)
            nested += _object("parameters", fields.pop("parameters", {})).items()
            for name, value in fields.items():
                if name in _PARAMETERS:
                    nested.append((name, value))
                    self.used.add(name)
                elif len(self.ignored) < _MAX_LISTED_NAMES:
                    self.ignored.add(name)
        row.parameters = check_parameters(_native_parameters(nested))
        to_wire(row.prompt, row.parameters)  # called only to raise if the row cannot be sent

    def _prompt(self, fields: dict[str, Any]) -> Any:
        name, prompt = _pop_one(fields, self.prompt_fields)
        if prompt is None:
            others = [name for name in fields if name not in _PARAMETERS][:_MAX_LISTED_NAMES]
            found = f", only {', '.join(others)} (--column chooses another)" if others else ""
            raise InvalidRequestError(f"has no {' or '.join(self.prompt_fields)}{found}")
        if prompt == "":
            raise InvalidRequestError(f"{name} is empty")
        if isinstance(prompt, list) and all(isinstance(item, dict) for item in prompt):
            return [_with_known_role(message) for message in prompt]
        if name == "messages":
            raise _bad(name, prompt, "it must be a JSON list of objects with a role and content")
        return prompt


def _object(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _bad(name, value, "it must be a JSON object")
    return {_name(key): item for key, item in value.items() if item is not None}


def _set_once(fields: dict[str, Any], name: str, value: object) -> None:
    if fields.setdefault(name, value) is not value and fields[name] != value:
        raise _bad(name, fields[name], f"it is given again as {reprlib.repr(value)}")


def _pop_one(fields: dict[str, Any], names: tuple[str, ...]) -> tuple[str, Any]:
    present = [name for name in names if name in fields]
    if len(present) > 1 and names is PROMPT_FIELDS:
        raise InvalidRequestError(f"has both {' and '.join(present)}: choose one with --column")
    return (present[0], fields.pop(present[0])) if present else ("", None)


def _id(value: object) -> str | int | None:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if value is None or (isinstance(value, str | int) and not isinstance(value, bool)):
        return None if value == "" else value
    raise _bad("the id", value, "it must be text or a whole number")


def _with_known_role(message: dict[str, Any]) -> dict[str, Any]:
    """Normalises a message's role, and refuses an unknown one.

    A chat template would accept any role without an error, and the model would then misread it.
    """
    role = message.get("role")
    if not isinstance(role, str) or _name(role) not in _ROLES:
        raise _bad("a message's role", role, f"it must be one of {', '.join(_ROLES)}")
    return message | {"role": _name(role)}


def _native_parameters(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Translates TGI's and OpenAI's parameter names and values to the client's."""
    parameters: dict[str, Any] = {}
    for name, value in pairs:
        if name in _FIXED and value != _FIXED[name]:
            raise _bad(name, value, f"a batch supports only {_FIXED[name]!r}")
        if name in _FIXED or name in _WITHOUT_EFFECT:
            continue
        if name in ("grammar", "response_format"):
            name, value = _grammar(name, value)
        if name == "logprobs" and type(value) is int:  # on /v1/completions it is a count
            _set_once(parameters, "top_n_tokens", value)
            value = True
        name = _ALIASES.get(name, name)
        if name in _NUMBERS and isinstance(value, str):
            value = _number(name, value)
        _set_once(parameters, name, value)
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
    raise _bad(name, value, "it must be a JSON schema, a JSON object or a regex, as over HTTP")


def _number(name: str, text: str) -> int | float:
    """Parses a number that was stored as text, with a decimal point or a decimal comma."""
    digits = unicodedata.normalize("NFKC", text).strip()
    # Refuse what may be a thousands separator. "1,000" is always ambiguous. "1.000" is ambiguous
    # only for an integer parameter, since a temperature, say, is never a thousand.
    grouped = "[.,]" if _NUMBERS[name] is int else ","
    if re.fullmatch(rf"[1-9]\d{{0,2}}({grouped}\d{{3}})+", digits):
        raise _bad(name, text, "that mark may be for decimals or thousands, so write it without")
    if not re.fullmatch(r"[+-]?(\d{1,30}[.,]?\d{0,30}|[.,]\d{1,30})([eE][+-]?\d{1,2})?", digits):
        raise _bad(name, text, "it must be a plain number, like 1200 or 0.7")
    number = Decimal(digits.replace(",", "."))
    return int(number) if number == int(number) else float(number)


def _bad(name: str, value: object, reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"{name} is {reprlib.repr(value)}: {reason}")
