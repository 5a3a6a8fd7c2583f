"""Runs the rows that the store lacks, and records each as it finishes."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal._batch import BatchError
from shoal._batch.inputs import Rows
from shoal._batch.rows import Row
from shoal._batch.store import Result, Store, Tally, open_store
from shoal._client import Client
from shoal._errors import GenerationError, InvalidRequestError
from shoal._requests import GRAMMARS, to_wire
from shoal._responses import Response, ServerInfo, Token
from shoal._window import Item, Outcome

_MODEL_FIELDS = ("model_id", "model_sha", "dtype", "quantize")
# The server cannot refuse these, except together with a row.
_SAFE_SETTINGS = {"max_new_tokens", "seed", "ignore_eos"}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All that shapes the answers, apart from the rows and the model."""

    parameters: Mapping[str, Any]  # a row's own win over these
    chat: bool = False  # whether a plain prompt is sent as a user's message
    system: str | None = None

    def stored(self) -> Any:
        """Unset ones are left out, so that a later release can add a setting and still resume."""
        settings = {**self.parameters, "chat": self.chat or None, "system": self.system}
        return json.loads(json.dumps({k: v for k, v in settings.items() if v is not None}))

    def prompt(self, prompt: Any) -> Any:
        if isinstance(prompt, str) and (self.chat or self.system):
            prompt = [{"role": "user", "content": prompt}]
        is_chat = isinstance(prompt, list) and isinstance(prompt[0], dict)
        if self.system and is_chat and prompt[0]["role"] not in ("system", "developer"):
            return [{"role": "system", "content": self.system}, *prompt]
        return prompt


class Job:
    def __init__(self, rows: Rows, settings: Settings, store: Store) -> None:
        self._rows, self._settings, self._store = rows, settings, store

    @property
    def tally(self) -> Tally:
        """Of every finished row, those of earlier runs too."""
        return self._store.tally

    @property
    def complete(self) -> bool:
        return self._store.written == self._rows.count

    def run(self, client: Client, on_progress: Callable[[], None]) -> None:
        """A fault of the server is raised, and leaves the rows that it touched for the next run."""
        info = client.info()
        if not self.tally.rows:
            self._try_settings(client)
        self._store.begin({name: getattr(info, name) for name in _MODEL_FIELDS})
        sent: dict[int, tuple[int, Row]] = {}

        def items() -> Iterator[Item]:
            missing = (pair for pair in enumerate(self._rows) if not self._store.has(pair[0]))
            for number, (index, row) in enumerate(missing):
                sent[number] = index, row
                yield self._item(row, info)

        with closing(client._as_completed(items())) as outcomes:
            for number, outcome in outcomes:
                index, row = sent.pop(number)
                self._store.put(index, _result(row, outcome))
                on_progress()
        self._store.finish()

    def _try_settings(self, client: Client) -> None:
        """A flag that the server refuses would fail every row, and failed rows are not redone."""
        if self._settings.stored().keys() - _SAFE_SETTINGS:
            parameters: Any = {**self._settings.parameters, "max_new_tokens": 1}
            try:
                list(client.generate_many([self._settings.prompt("a")], **parameters))
            except InvalidRequestError as error:
                raise BatchError(f"the server refuses these flags: {error}") from None

    def _item(self, row: Row, info: ServerInfo) -> Item:
        if row.error:
            return InvalidRequestError(row.error)
        parameters = dict(self._settings.parameters)
        if parameters.get("seed") is not None:
            parameters["seed"] = row_seed(parameters["seed"], row.id)
        if row.model in info.adapters:
            parameters["adapter_id"] = row.model
        if any(name in row.parameters for name in GRAMMARS):
            parameters |= dict.fromkeys(GRAMMARS)
        try:
            return to_wire(self._settings.prompt(row.prompt), parameters | row.parameters)
        except InvalidRequestError as error:
            return error


@contextmanager
def open_job(rows: Rows, settings: Settings, output: Path) -> Iterator[Job]:
    job = {"input": {"rows": rows.count, "sha256": rows.digest}, "settings": settings.stored()}
    with open_store(output, job, (row.id for row in rows)) as store:
        yield Job(rows, settings, store)


def row_seed(seed: int, row_id: object) -> int:
    """Equal prompts get different samples. 48 bits pass unharmed through any JSON reader."""
    text = f"{seed}:{row_id}".encode(errors="backslashreplace")
    return int.from_bytes(hashlib.sha256(text).digest()[:6], "big")


def _result(row: Row, outcome: Outcome) -> Result:
    if not isinstance(outcome, Response):
        return {
            "id": row.id,
            "error": f"line {row.line}: {outcome}",
            "error_type": "generation" if isinstance(outcome, GenerationError) else "validation",
            "line": row.line,
        }
    lists = {
        "tool_calls": [dataclasses.asdict(call) for call in outcome.tool_calls],
        "tokens": [_token(token) for token in outcome.tokens],
        "prefill": [_token(token) for token in outcome.prefill],
    }
    return {
        "id": row.id,
        "generated_text": outcome.text,
        "finish_reason": outcome.finish_reason,
        "prompt_tokens": outcome.prompt_tokens,
        "generated_tokens": outcome.generated_tokens,
        "seed": outcome.seed,
        **{name: values for name, values in lists.items() if values},
    }


def _token(token: Token) -> dict[str, Any]:
    finite = token.logprob is not None and math.isfinite(token.logprob)  # JSON has no infinity
    fields = {"id": token.id, "text": token.text, "logprob": token.logprob if finite else None}
    if token.top_tokens:
        return {**fields, "top_tokens": [_token(top) for top in token.top_tokens]}
    return fields
