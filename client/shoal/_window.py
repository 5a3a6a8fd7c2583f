"""Decides which items of a long list are at the server. It has no IO and no clock.

Invariants:
- Every item that is added comes out of `finished` exactly once, unless an error ends the list.
- At most `limit` items are in flight. Overload halves that and pauses; success restores it.
- No item is taken more than `LOOKAHEAD * limit` places past the oldest unfinished one, so memory
  is bounded, and yet one slow item does not leave the server idle.
- Only an item's own fault becomes its outcome. A fault of the server is raised.
"""

import heapq
from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeAlias, TypeVar

from shoal._errors import GenerationError, InvalidRequestError, OverloadedError, ShoalError
from shoal._responses import Response
from shoal_proto import generation_pb2 as pb

LOOKAHEAD = 16
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 2.0

Item: TypeAlias = pb.GenerateRequest | InvalidRequestError
Outcome: TypeAlias = Response | ShoalError
T = TypeVar("T")


class Window:
    def __init__(self, limit: int) -> None:
        self._limit = self._allowed = limit
        self._added = 0
        self._closed = False
        self._unfinished: dict[int, pb.GenerateRequest] = {}  # oldest first
        self._unsent: list[int] = []  # a heap
        self._finished: deque[tuple[int, Outcome]] = deque()
        self._pause = FIRST_PAUSE
        self._paused_until = 0.0

    @property
    def wants_item(self) -> bool:
        oldest = next(iter(self._unfinished), self._added)
        return (
            not self._closed
            and len(self._unfinished) < self._allowed
            and self._added - oldest < LOOKAHEAD * self._limit
        )

    @property
    def done(self) -> bool:
        return self._closed and not self._unfinished and not self._finished

    def add(self, item: Item | None) -> None:
        """None ends the list."""
        if item is None:
            self._closed = True
            return
        if isinstance(item, InvalidRequestError):
            self._finished.append((self._added, item))
        else:
            item.background = True
            self._unfinished[self._added] = item
            heapq.heappush(self._unsent, self._added)
        self._added += 1

    def sendable(self, now: float) -> Iterator[tuple[int, pb.GenerateRequest]]:
        while self._could_send and now >= self._paused_until:
            index = heapq.heappop(self._unsent)
            yield index, self._unfinished[index]

    def pause(self, now: float) -> float | None:
        """Seconds until `sendable` has more. None if that takes an answer or an item, not time."""
        return max(0.0, self._paused_until - now) if self._could_send else None

    def settle(self, index: int, outcome: Outcome, now: float) -> None:
        if isinstance(outcome, OverloadedError):
            heapq.heappush(self._unsent, index)
            if now >= self._paused_until:  # a burst of refusals counts once
                self._allowed = max(1, self._allowed // 2)
                self._paused_until = now + self._pause
                self._pause = min(2 * self._pause, LONGEST_PAUSE)
        elif isinstance(outcome, Response | InvalidRequestError | GenerationError):
            del self._unfinished[index]
            self._finished.append((index, outcome))
            self._allowed = min(self._allowed + 1, self._limit)
            self._pause = FIRST_PAUSE
        else:
            raise outcome

    def finished(self) -> Iterator[tuple[int, Outcome]]:
        while self._finished:
            yield self._finished.popleft()

    @property
    def _could_send(self) -> bool:
        return bool(self._unsent) and len(self._unfinished) - len(self._unsent) < self._allowed


class InOrder(Generic[T]):
    """Holds numbered values until all earlier ones have come."""

    def __init__(self, start: int = 0) -> None:
        self.next = start
        self.held: dict[int, T] = {}

    def release(self) -> Iterator[T]:
        while self.next in self.held:
            self.next += 1
            yield self.held.pop(self.next - 1)
