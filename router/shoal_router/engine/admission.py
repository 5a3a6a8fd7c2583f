"""The request slots: there are `--max-concurrent-requests`, and each admitted request holds one.

Invariants:
- No more slots are ever taken than there are.
- Background requests wait for slots first come, first served, and leave a quarter of them free. So
  that they always advance, the first in line may use that quarter when no other is running.
"""

import asyncio
import math
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

from shoal_router.errors import InvalidRequest, Overloaded


class RequestSlots:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._background_limit = limit - math.ceil(limit / 4)
        self.taken = 0
        self._taken_by_background = 0
        self._reserved = 0
        self._waiters: OrderedDict[asyncio.Future[None], int] = OrderedDict()

    @property
    def num_waiting(self) -> int:
        return len(self._waiters)

    @contextmanager
    def reserving_slot(self) -> Iterator[None]:
        """Reserves a slot while a request is prepared, so that a full server refuses it early."""
        self._check_room(self._reserved + 1)
        self._reserved += 1
        try:
            yield
        finally:
            self._reserved -= 1

    def take(self, count: int) -> None:
        self._check_possible(count)
        self._check_room(count)
        self.taken += count

    async def take_background(self, count: int) -> None:
        self._check_possible(count)
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiters[turn] = count
        self._admit_waiters()
        try:
            await turn
        except asyncio.CancelledError:
            self._waiters.pop(turn, None)
            was_admitted = turn.done() and not turn.cancelled()
            self.release(count if was_admitted else 0, background=True)
            raise

    def release(self, count: int, *, background: bool) -> None:
        self.taken -= count
        if background:
            self._taken_by_background -= count
        self._admit_waiters()

    def _admit_waiters(self) -> None:
        while self._waiters:
            turn, count = next(iter(self._waiters.items()))
            if not turn.cancelled():
                limit = self._background_limit if self._taken_by_background else self._limit
                if self.taken + count > limit:
                    return
                self.taken += count
                self._taken_by_background += count
                turn.set_result(None)
            del self._waiters[turn]

    def _check_room(self, count: int) -> None:
        if self.taken + count > self._limit:
            raise Overloaded(
                f"the server is full, and takes {self._limit} requests at once "
                "(--max-concurrent-requests): try again later"
            )

    def _check_possible(self, count: int) -> None:
        if count > self._limit:
            raise InvalidRequest(
                f"this needs {count} sequences at once, and --max-concurrent-requests is "
                f"{self._limit}: ask for fewer"
            )
