"""Sends the rows that have no stored result yet, and stores each result as it arrives."""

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
from shoal._batch.store import RowResult, Store, Tally, open_store
from shoal._client import Client
from shoal._errors import GenerationError, InvalidRequestError
from shoal._requests import GRAMMARS, to_wire
from shoal._responses import Response, ServerInfo, Token
from shoal._window import Item, Outcome

_MODEL_FIELDS = ("model_id", "model_sha", "dtype", "quantize")
# The server can refuse these only in combination with a row (a long prompt, say), so they need no
# trial request. See `_try_settings`.
_SETTINGS_WITHOUT_TRIAL = {"max_new_tokens", "seed", "ignore_eos"}


@dataclass(frozen=True, kw_only=True)
class JobSettings:
    """Everything that affects the answers, apart from the rows and the model."""

    parameters: Mapping[str, Any]  # a row's own parameters override these
    chat: bool = False  # whether a plain prompt is sent as a user's message
    system: str | None = None

    def stored(self) -> Any:
        """The settings as the job file records them.

        Unset ones are left out, so that a later release can add a setting and still resume this
        job.
        """
        settings = {**self.parameters, "chat": self.chat or None, "system": self.system}
        return json.loads(json.dumps({k: v for k, v in settings.items() if v is not None}))

    def prompt(self, prompt: Any) -> Any:
        """Applies --chat and --system to a row's prompt."""
        if isinstance(prompt, str) and (self.chat or self.system):
            prompt = [{"role": "user", "content": prompt}]
        is_chat = isinstance(prompt, list) and isinstance(prompt[0], dict)
        if self.system and is_chat and prompt[0]["role"] not in ("system", "developer"):
            return [{"role": "system", "content": self.system}, *prompt]
        return prompt


class BatchJob:
    def __init__(self, rows: Rows, settings: JobSettings, store: Store) -> None:
        self._rows, self._settings, self._store = rows, settings, store

    @property
    def tally(self) -> Tally:
        """The counts over every finished row, including those of earlier runs."""
        return self._store.tally

    @property
    def complete(self) -> bool:
        return self._store.written == self._rows.count

    def run(self, client: Client, on_progress: Callable[[], None]) -> None:
        """Runs the unfinished rows.

        If the server fails, the error is raised, and the rows in flight are left for the next run.
        """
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
        """Sends one trial request with the flags, and stops the job if the server refuses it.

        Otherwise a bad flag would fail every row, and failed rows are not retried on resuming.
        """
        if self._settings.stored().keys() - _SETTINGS_WITHOUT_TRIAL:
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
            # A request has one grammar at most, so the row's replaces any that the flags gave.
            parameters |= dict.fromkeys(GRAMMARS)
        try:
            return to_wire(self._settings.prompt(row.prompt), parameters | row.parameters)
        except InvalidRequestError as error:
            return error


@contextmanager
def open_job(rows: Rows, settings: JobSettings, output: Path) -> Iterator[BatchJob]:
    job = {"input": {"rows": rows.count, "sha256": rows.digest}, "settings": settings.stored()}
    with open_store(output, job, (row.id for row in rows)) as store:
        yield BatchJob(rows, settings, store)


def row_seed(seed: int, row_id: object) -> int:
    """Derives a row's seed from the job's, so that equal prompts get different samples.

    It has 48 bits, so that it stays exact in JSON readers that hold numbers as doubles.
    """
    text = f"{seed}:{row_id}".encode(errors="backslashreplace")
    return int.from_bytes(hashlib.sha256(text).digest()[:6], "big")


def _result(row: Row, outcome: Outcome) -> RowResult:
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
