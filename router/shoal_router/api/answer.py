"""A whole response, which is a stream's events joined."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from shoal_router.request import Event, Finish, Token

_BYTES_PER_TOKEN = 8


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

    @property
    def size(self) -> int:
        """The work of listing its tokens and their alternatives, in the offloader's bytes."""
        runs = (self.prefill, self.tokens)
        return _BYTES_PER_TOKEN * sum(len(run) * (1 + len(run[-1].top)) for run in runs if run)

    @property
    def mean_logprob(self) -> float:
        """What `best_of` ranks by."""
        return fmean([token.logprob or 0.0 for token in self.tokens] or [0.0])
