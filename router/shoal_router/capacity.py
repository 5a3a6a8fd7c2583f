"""A fixed amount of something that requests take and give back, such as slots or bytes.

Invariants:
- No more is ever taken than there is.
- Background work waits for it first come, first served, and leaves a quarter of it free. So that
  it always advances, the first in line may use that quarter when no other background work has any.
"""

import asyncio
import math
from collections import OrderedDict

from shoal_router.errors import Overloaded


class Capacity:
    def __init__(self, limit: int, when_full: str) -> None:
        """`when_full` is the message for those who find no room."""
        self.limit = limit
        self.background_limit = limit - math.ceil(limit / 4)
        self.taken = 0
        self._when_full = when_full
        self._taken_by_background = 0
        self._waiters: OrderedDict[asyncio.Future[None], int] = OrderedDict()

    @property
    def num_waiting(self) -> int:
        return len(self._waiters)

    def require_room(self, amount: int) -> None:
        if self.taken + amount > self.limit:
            raise Overloaded(self._when_full)

    def take(self, amount: int) -> None:
        """Raises Overloaded."""
        self.require_room(amount)
        self.taken += amount

    async def take_background(self, amount: int) -> None:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiters[turn] = amount
        self._admit_waiters()
        try:
            await turn
        except asyncio.CancelledError:
            self._waiters.pop(turn, None)
            was_admitted = turn.done() and not turn.cancelled()
            self.release(amount if was_admitted else 0, background=True)
            raise

    def release(self, amount: int, *, background: bool) -> None:
        self.taken -= amount
        if background:
            self._taken_by_background -= amount
        self._admit_waiters()

    def _admit_waiters(self) -> None:
        while self._waiters:
            turn, amount = next(iter(self._waiters.items()))
            if not turn.cancelled():
                limit = self.background_limit if self._taken_by_background else self.limit
                if self.taken + amount > limit:
                    return
                self.taken += amount
                self._taken_by_background += amount
                turn.set_result(None)
            del self._waiters[turn]
