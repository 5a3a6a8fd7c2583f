"""Embedding, reranking and classifying: options, results, and the translation of both."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypedDict

from shoal._errors import InvalidRequestError, refusing
from shoal._messages import wire_message
from shoal._requests import Prompt
from shoal._responses import Fingerprints, to_fingerprints
from shoal_proto import generation_pb2 as pb

_TO_FIT = 2**32 - 1

# A text, a tuple of two texts, token ids, or a finished conversation.
ClassifierInput: TypeAlias = Prompt | tuple[str, str]


class PoolingOptions(TypedDict, total=False):
    """The keyword arguments of `embed`, `rerank` and `classify`. None is the same as unset."""

    # True cuts a long input to the model's limit, and a number to that. False refuses it.
    truncate: bool | int | None
    truncate_left: bool | None  # cut its start, and not its end
    prompt_name: str | None  # one of the model's prompts, such as "query"
    normalize: bool | None  # unit length, or probabilities; unset: as the model's files say
    adapter_id: str | None
    cache_salt: str | None
    priority: int | None


class RerankOptions(PoolingOptions, total=False):
    max_tokens_per_doc: int | None  # read this much of each document, in chunks if need be


@dataclass(frozen=True, slots=True, kw_only=True)
class Embeddings:
    vectors: list[list[float]]  # in the order of the inputs
    prompt_tokens: int
    model: str
    fingerprints: Fingerprints
    truncated: list[int]  # the indexes of those that were cut


@dataclass(frozen=True, slots=True, kw_only=True)
class Ranking:
    scores: list[float]  # in the order of the documents; higher is more relevant
    prompt_tokens: int
    model: str
    fingerprints: Fingerprints
    truncated: list[int]  # the indexes of those that were cut
    _top_n: int | None = field(default=None, repr=False)  # where a route's body asked for fewer

    @property
    def order(self) -> list[int]:
        """The documents' indexes, the most relevant first."""
        return sorted(range(len(self.scores)), key=lambda index: -self.scores[index])[: self._top_n]


@dataclass(frozen=True, slots=True, kw_only=True)
class Classification:
    label: str  # the one with the highest score
    score: float
    scores: list[float]  # in the order of `Classifications.labels`


@dataclass(frozen=True, slots=True, kw_only=True)
class Classifications:
    results: list[Classification]  # in the order of the inputs
    labels: list[str]
    are_probabilities: bool  # or else the scores are logits
    prompt_tokens: int
    model: str
    fingerprints: Fingerprints
    truncated: list[int]  # the indexes of those that were cut


def classify_request(
    inputs: str | Iterable[ClassifierInput], options: Mapping[str, Any]
) -> pb.ClassifyRequest:
    with refusing("an input must be text, a tuple of two, or a list of token ids or of messages"):
        items = list(map(_classify_input, [inputs] if isinstance(inputs, str) else inputs))
    return pb.ClassifyRequest(inputs=items, options=_options(options))


def embed_request(
    inputs: str | Iterable[str | Sequence[int]], dimensions: int | None, options: Mapping[str, Any]
) -> pb.EmbedRequest:
    with refusing("an input must be text or a list of token ids"):
        items = [
            pb.EmbedInput(text=each) if isinstance(each, str) else _token_ids(each)
            for each in ([inputs] if isinstance(inputs, str) else inputs)
        ]
    with refusing("dimensions must be a positive whole number"):
        return pb.EmbedRequest(inputs=items, dimensions=dimensions, options=_options(options))


def rerank_request(
    query: str, documents: Iterable[str], options: Mapping[str, Any]
) -> pb.RerankRequest:
    if isinstance(documents, str):
        raise InvalidRequestError("rerank takes many documents: put this one in a list")
    shared = dict(options)
    with refusing("max_tokens_per_doc must be a positive whole number"):
        request = pb.RerankRequest(max_tokens_per_doc=shared.pop("max_tokens_per_doc", None))
    with refusing("the query and each document must be text"):
        request.MergeFrom(
            pb.RerankRequest(query=query, documents=documents, options=_options(shared))
        )
    return request


def to_embeddings(message: pb.EmbedResponse) -> Embeddings:
    return Embeddings(vectors=[each.values[:] for each in message.embeddings], **_totals(message))


def to_ranking(message: pb.RerankResponse) -> Ranking:
    return Ranking(scores=message.scores[:], **_totals(message))


def to_classifications(message: pb.ClassifyResponse) -> Classifications:
    labels = message.labels[:]

    def result(scores: list[float]) -> Classification:
        best = max(scores)
        return Classification(label=labels[scores.index(best)], score=best, scores=scores)

    return Classifications(
        results=[result(each.scores[:]) for each in message.results],
        labels=labels,
        are_probabilities=message.are_probabilities,
        **_totals(message),
    )


def _totals(message: pb.EmbedResponse | pb.RerankResponse | pb.ClassifyResponse) -> dict[str, Any]:
    return {
        "prompt_tokens": message.prompt_tokens,
        "model": message.model,
        "fingerprints": to_fingerprints(message.fingerprints),
        "truncated": message.truncated[:],
    }


def _classify_input(item: Any) -> pb.ClassifyInput:
    match item:
        case str():
            return pb.ClassifyInput(text=item)
        case [str(first), str(second)]:
            return pb.ClassifyInput(pair=pb.TextPair(first=first, second=second))
        case [Mapping(), *_]:
            return pb.ClassifyInput(chat=pb.Chat(messages=map(wire_message, item)))
    return pb.ClassifyInput(token_ids=_token_ids(item).token_ids)


def _token_ids(ids: Sequence[int]) -> pb.EmbedInput:
    if ids is None or isinstance(ids, bytes | Mapping):
        raise TypeError(f"this one is of type {type(ids).__name__}")
    return pb.EmbedInput(token_ids=pb.TokenIds(ids=ids))


def _options(options: Mapping[str, Any]) -> pb.PoolingOptions:
    known = PoolingOptions.__annotations__
    message = pb.PoolingOptions()
    for name, value in options.items():
        if name not in known:
            raise InvalidRequestError(f"there is no option {name}; there are {', '.join(known)}")
        if name == "truncate" and isinstance(value, bool):
            name, value = ("truncate", _TO_FIT) if value else ("no_auto_truncate", True)
        if value is not None:
            with refusing(f"{name} is not valid"):
                setattr(message, name, value)
    return message
