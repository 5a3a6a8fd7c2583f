"""A whole response, which is a stream's events joined."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from shoal_router.request import Event, Finish, Token


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: Sequence[Token]
    prefill: Sequence[Token]
    finish: Finish

    @classmethod
    def join(cls, events: Sequence[Event]) -> Self:
        finish = events[-1].finish
        assert finish is not None
        return cls(
            text="".join(event.text for event in events),
            tokens=[event.token for event in events if event.token],
            prefill=events[0].prefill,
            finish=finish,
        )


def best_first(answers: Sequence[Answer]) -> list[Answer]:
    """By the mean logprob of their tokens."""

    def score(answer: Answer) -> float:
        return fmean([token.logprob or 0.0 for token in answer.tokens] or [0.0])

    return sorted(answers, key=score, reverse=True)
