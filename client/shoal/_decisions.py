"""Decisions: the questions, their answers, and the translation of both."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias, TypedDict

from shoal._errors import InvalidRequestError, refusing
from shoal._messages import wire_part
from shoal._responses import Fingerprints, to_fingerprints
from shoal_proto import generation_pb2 as pb

# Text, or text and images as the parts of a message.
Evidence: TypeAlias = str | Sequence[Mapping[str, Any]]


@dataclass(frozen=True, slots=True)
class Question:
    """Yes or no, unless it has `choices` or `levels`: labels, or a map of them to descriptions."""

    instructions: str
    _: KW_ONLY
    choices: Sequence[str] | Mapping[str, str | None] | None = None
    levels: Sequence[str] | Mapping[str, str | None] | None = None  # from the lowest up
    name: str = ""  # returned with the answer; the model does not see it


Questions: TypeAlias = str | Question | Iterable[str | Question]


class DecisionOptions(TypedDict, total=False):
    """The keyword arguments of `decide`. None is the same as unset."""

    adapter_id: str | None
    cache_salt: str | None
    priority: int | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Decision:
    name: str
    answer: str  # the likeliest label: "yes", "no", a choice or a level
    probabilities: Mapping[str, float] = field(hash=False)  # by label, in the question's order
    score: float | None  # for levels: the expected one, counted from 0
    confidence: float  # 0 if all labels are equally likely, and 1 if one is certain

    @property
    def probability(self) -> float:
        """That of `answer`."""
        return self.probabilities[self.answer]


@dataclass(frozen=True, slots=True, kw_only=True)
class Decisions:
    answers: list[Decision]  # in the order of the questions
    prompt_tokens: int  # in which the input counts once
    cached_tokens: int
    model: str
    fingerprints: Fingerprints
    _body: str = field(default="", repr=False)  # the route's own response, to a route's body


def decide_request(
    evidence: Evidence, questions: Questions, options: Mapping[str, Any]
) -> pb.DecideRequest:
    known = DecisionOptions.__annotations__
    if unknown := options.keys() - known:
        raise InvalidRequestError(
            f"there is no option {min(unknown)}; there are {', '.join(known)}"
        )
    with refusing("an option is not valid"):
        request = pb.DecideRequest(**options)
    with refusing("the input must be text, or a list of a message's parts"):
        parts = [{"type": "text", "text": evidence}] if isinstance(evidence, str) else evidence
        if not isinstance(parts, Sequence) or not all(isinstance(x, Mapping) for x in parts):
            raise TypeError(f"this one is of type {type(evidence).__name__}")
        request.input.extend(wire_part(part, is_result=False) for part in parts)
    with refusing("a question must be text, or a shoal.Question whose labels are text"):
        asked = [questions] if isinstance(questions, str | Question) else questions
        if isinstance(asked, Mapping):
            raise TypeError("give a list, and name each with Question's `name`")
        request.questions.extend(map(_question, asked))
    return request


def to_decisions(message: pb.DecideResponse, body: str = "") -> Decisions:
    return Decisions(
        answers=[
            Decision(
                name=each.name,
                answer=each.answer,
                probabilities=dict(zip(each.labels, each.probabilities, strict=True)),
                score=each.score if each.HasField("score") else None,
                confidence=each.confidence,
            )
            for each in message.decisions
        ],
        prompt_tokens=message.prompt_tokens,
        cached_tokens=message.cached_tokens,
        model=message.model,
        fingerprints=to_fingerprints(message.fingerprints),
        _body=body,
    )


def _question(given: str | Question) -> pb.Question:
    question = given if isinstance(given, Question) else Question(given)
    message = pb.Question(instructions=question.instructions, name=question.name)
    if question.choices is not None and question.levels is not None:
        raise InvalidRequestError("a question has both choices and levels: give only one")
    labels = question.levels if question.choices is None else question.choices
    if isinstance(labels, str):
        raise InvalidRequestError(f"the labels are the one text {labels!r}: give a list of them")
    if labels is not None:
        is_score = question.choices is None
        message.type = pb.QUESTION_TYPE_SCORE if is_score else pb.QUESTION_TYPE_CHOICE
        for label in labels:
            meaning = labels[label] if isinstance(labels, Mapping) else None
            message.options.add(label=label, description=meaning)
    return message
