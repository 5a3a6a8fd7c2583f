"""A deadline that moves with every step, without the cost of a timer each time."""

import asyncio
import math


class Deadline:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._due = self._armed_for = math.inf
        self._seconds, self._message = 0.0, ""
        self.missed: asyncio.Future[str] = self._loop.create_future()

    def set(self, seconds: float, message: str) -> None:
        """`message` is a format string, which is given the seconds if the deadline is missed."""
        self._seconds, self._message = seconds, message
        self._due = self._loop.time() + seconds
        if self._due < self._armed_for:
            self._arm()

    def clear(self) -> None:
        self._due = math.inf

    def _arm(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._armed_for = self._due
        self._timer = self._loop.call_at(self._due, self._expire) if self._due < math.inf else None

    def _expire(self) -> None:
        if self._due > self._armed_for:
            self._arm()
        elif not self.missed.done():
            self.missed.set_result(self._message.format(self._seconds))
