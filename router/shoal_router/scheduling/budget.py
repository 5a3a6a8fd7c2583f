"""How long a step takes, and so how much may go into one."""

import math
from dataclasses import dataclass

# However slow the model, a step that has a time limit may still prefill this many tokens.
MIN_PREFILL_TOKENS = 16

_MEMORY_SECONDS = 2.0  # the average is over about this much time in steps
# One freak step must not move the average far, so its weight and its slowdown are both capped.
_LONGEST_SAMPLE_SECONDS, _SLOWEST_SAMPLE = 0.5, 2.5


@dataclass(frozen=True)
class CostModel:
    """Warm-up's timings. `attended` adds up the positions that each token attends to."""

    step_seconds: float  # reading the weights once
    token_seconds: float
    position_seconds: float

    def arithmetic(self, tokens: int, attended: int) -> float:
        return tokens * self.token_seconds + attended * self.position_seconds

    def seconds(self, tokens: int, attended: int) -> float:
        weights = max(self.step_seconds, tokens * self.token_seconds)
        return weights + attended * self.position_seconds

    def tokens_within(self, seconds: float, start: int) -> int:
        """The longest chunk from position `start` whose arithmetic takes at most `seconds`."""
        if seconds <= 0:
            return 0
        # The positive root of position_seconds / 2 * n**2 + linear * n = seconds.
        linear = self.token_seconds + self.position_seconds * (start + 0.5)
        discriminant = linear**2 + 2 * self.position_seconds * seconds
        return int(2 * seconds / (linear + math.sqrt(discriminant)))

    @property
    def cheap_tokens(self) -> int:
        """A step of up to this many tokens costs little more than a step of one."""
        return max(2, round(1.5 * self.step_seconds / self.token_seconds))


class Slowdown:
    """How many times longer steps take now than the cost model says.

    It is a moving average. Warm-up times the machine once, but a shared host's speed drifts.
    """

    def __init__(self) -> None:
        self.factor = 1.0

    def observe(self, modelled_seconds: float, seconds: float) -> None:
        expected = self.factor * modelled_seconds
        weight = min(expected, _LONGEST_SAMPLE_SECONDS) / _MEMORY_SECONDS
        self.factor *= 1 + weight * (min(seconds / expected, _SLOWEST_SAMPLE) - 1)


def attended_by(start: int, count: int) -> int:
    """The positions that a chunk's tokens attend to, added up over its tokens."""
    return count * start + count * (count + 1) // 2


class PrefillBudget:
    """What one step may still spend on prompts: tokens, and also time if the step is `timed`.

    A step is timed when it samples for a stream, whose client would notice a long gap.
    """

    def __init__(self, cost: CostModel, tokens: int, seconds: float, timed: bool) -> None:
        self.timed = timed
        self._cost = cost
        self._tokens = tokens
        self._seconds = seconds
        self._guaranteed = MIN_PREFILL_TOKENS

    def affordable(self, start: int) -> int:
        """The longest chunk that may start at this position."""
        if not self.timed or self._seconds == math.inf:
            return self._tokens
        in_time = self._cost.tokens_within(self._seconds, start)
        return min(self._tokens, max(in_time, self._guaranteed))

    def spend(self, start: int, count: int) -> None:
        self._tokens -= count
        self._guaranteed -= count
        self._seconds -= self._cost.arithmetic(count, attended_by(start, count))
