"""The one request type and the one stream of events that every API translates to and from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, NamedTuple, Protocol

SEED_RANGE = 2**64
# In any queue, how many of higher priority may go ahead of the oldest before it has its turn.
MAX_OVERTAKES = 8


class Task(StrEnum):
    """What is wanted of a prompt. All but the first *pool* its hidden states into one vector."""

    GENERATE = "generate"
    EMBED = "embed"
    RERANK = "rerank"
    CLASSIFY = "classify"


@dataclass(frozen=True)
class Grammar:
    kind: Literal["json_schema", "regex", "lark"]
    source: str
    strict: bool = True  # False: a schema is enforced as far as it can be, and never refused
    cache_salt: str = ""  # grammars with different salts are checked separately


@dataclass(frozen=True)
class Adapter:
    """A loaded LoRA adapter. Its name may later be given to another."""

    name: str
    digest: str  # of its content, in hex
    key: str  # what the shards call it


@dataclass(frozen=True, eq=False, kw_only=True)
class Tile:
    """An image, or a part of one, that the vision tower encodes by itself; see shard.proto."""

    digest: bytes
    height: int
    width: int
    pixels: bytes = field(repr=False)
    scales: Sequence[float]
    offsets: Sequence[float]


class ImageSpan(NamedTuple):
    """The image tokens of a prompt that one tile's features replace."""

    start: int
    rows: int
    columns: int
    tile: Tile

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns


class Stops(NamedTuple):
    strings: Sequence[str]
    keep: bool  # whether the one that is found stays in the text


@dataclass(frozen=True, eq=False)
class TokenRules:
    """What may be generated. The prompts of a list share one, which is then compiled once."""

    allowed_ids: Sequence[int]  # none allows all
    bad_words: Sequence[str]

    @classmethod
    def of(cls, allowed_ids: Sequence[int], bad_words: Sequence[str]) -> "TokenRules | None":
        return cls(allowed_ids, bad_words) if allowed_ids or bad_words else None


class ReplyWatcher(Protocol):
    """Parses a chat's reply inside the engine, which knows nothing of the model's syntax."""

    stops: Stops | None  # those that it looks for in the answer's text
    stop_string: str | None  # the one that it has found
    # How many more tokens are surely the model's own choice, before a thinking budget runs out.
    free_tokens: float
    forced_tokens: Sequence[int]  # if there are any, the next token must be one of them

    def add(self, token: "Token", text: str) -> bool:
        """Returns whether a stop token may end the reply here."""


Encode = Callable[[str], list[int]]


@dataclass(frozen=True, kw_only=True)
class Request:
    """One prompt and one answer, as the client asked for it: nothing here is validated yet."""

    id: str
    prompt: str | Sequence[int]
    images: Sequence[ImageSpan] = ()  # in order; the prompt is then token ids
    add_special_tokens: bool = True
    truncate: int | None = None

    task: Task = Task.GENERATE
    pool_from: int | None = None  # the first position that is pooled; set unless it generates
    second_segment: int = 0  # where the second text of a pair begins, if its tokens' type differs

    max_new_tokens: int | None = None  # None: as many as fit. 0 only scores the prompt.
    fit_context: bool = False  # lower a `max_new_tokens` that does not fit, instead of refusing it
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    keep_stop: bool = False  # whether the stop string or stop token stays in the text
    keep_special_tokens: bool = False  # whether they are in the text, apart from the final EOS
    ignore_eos: bool = False
    new_watcher: Callable[[Encode], ReplyWatcher] | None = None  # called for each choice

    sample: bool = False
    seed: int | None = None
    # By the names that the shards' logits processors declare, such as `temperature`.
    parameters: Mapping[str, float] = field(default_factory=dict)
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    token_rules: TokenRules | None = None
    sequence_breakers: Sequence[str] = ()  # for DRY. None at all means the usual ones
    grammar: Grammar | None = None

    processed_logprobs: bool = False  # TGI's meaning: measured after the processors
    top_n: int = 0
    prompt_logprobs: bool = False
    prompt_ranks: bool = False  # with `prompt_logprobs`
    return_token_ids: bool = False

    model_name: str | None = None  # the served name that the client used, for the response
    adapter_id: str | None = None
    adapter: Adapter | None = None  # what `adapter_id` meant when the call began; unset: look it up
    cache_salt: str = ""
    priority: int = 0  # lower goes first


class FinishReason(StrEnum):
    LENGTH = "length"
    EOS_TOKEN = "eos_token"
    STOP_SEQUENCE = "stop_sequence"


# Token and Event are made for every token, and a frozen dataclass takes much longer to make.
@dataclass(slots=True)
class Token:
    id: int
    text: str  # literal for a special token; empty if it ends inside a character
    logprob: float | None  # None for a prompt's first token
    special: bool
    top: Sequence["Token"] = ()
    rank: int | None = None  # with `prompt_ranks`: how many tokens were at least as likely


@dataclass(frozen=True, slots=True, kw_only=True)
class Finish:
    reason: FinishReason
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    seed: int | None  # None when greedy
    validation_seconds: float
    queue_seconds: float
    inference_seconds: float
    stop_string: str | None = None  # the one that ended the output

    @property
    def total_seconds(self) -> float:
        return self.validation_seconds + self.queue_seconds + self.inference_seconds


@dataclass(slots=True, kw_only=True)
class Event:
    """One generated token. A stream ends with an event that has `finish`, or with an error."""

    token: Token | None  # None only when max_new_tokens is 0
    text: str  # what can be shown now; the pieces, joined, are the whole response
    prefill: Sequence[Token] = ()  # on the first event, with prompt_logprobs
    vector: bytes = b""  # of a pooled prompt, whose only event this is: little-endian float32s
    stops: Stops | None = None  # a watcher's. `text` is then uncut, and the parser applies them
    finish: Finish | None = None
