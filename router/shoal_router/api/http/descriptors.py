"""Keeps the last file descriptors in reserve, so that the router can always say that it is full.

The kernel gives out the lowest free descriptor. So a new connection whose descriptor is near the
limit shows that all those below are in use, whatever holds them. Such a connection makes room by
closing idle ones, and is itself closed after one response, which returns its descriptor. Those that
idle inside the reserve queue apart from the others, or a long flood would use it up one by one.
"""

import logging
import resource
import time
from collections.abc import Callable
from enum import Enum, auto

logger = logging.getLogger(__name__)

_MAX_RESERVE = 256
_CLOSED_AT_ONCE = 8
# A connection that has been idle for less than this is probably about to send a request.
_GRACE_SECONDS = 0.5
_LOG_EVERY_SECONDS = 10.0


class Room(Enum):
    AMPLE = auto()
    ONE_REQUEST = auto()
    NONE = auto()  # only for status routes


def descriptor_limit() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 2**31 - 1 if limit == resource.RLIM_INFINITY else limit


# What closes each idle connection, with the time since when it is idle. Oldest first.
_Idle = dict[Callable[[], None], float]


class DescriptorReserve:
    def __init__(self) -> None:
        self._idle_outside: _Idle = {}
        self._idle_inside: _Idle = {}
        self._next_log = 0.0

    def mark_idle(self, close: Callable[[], None], room: Room) -> None:
        """`room` is what `make_room` answered for this connection."""
        self.mark_not_idle(close)
        idle = self._idle_outside if room is Room.AMPLE else self._idle_inside
        idle[close] = time.monotonic()

    def mark_not_idle(self, close: Callable[[], None]) -> None:
        self._idle_outside.pop(close, None)
        self._idle_inside.pop(close, None)

    def make_room(self, descriptor: int) -> Room:
        """For a connection that has just been accepted."""
        limit = descriptor_limit()
        reserve = min(_MAX_RESERVE, limit // 4)
        used = (descriptor - (limit - reserve)) / reserve  # the share of the reserve
        if used < 0:
            return Room.AMPLE
        grace = _GRACE_SECONDS if used < 0.5 else 0
        closed = _close_oldest(self._idle_outside, grace) + _close_oldest(self._idle_inside, grace)
        self._log_shortage(limit)
        return Room.ONE_REQUEST if closed and used < 0.25 else Room.NONE

    def _log_shortage(self, limit: int) -> None:
        if time.monotonic() >= self._next_log:
            self._next_log = time.monotonic() + _LOG_EVERY_SECONDS
            logger.warning(
                "Nearly all %d file descriptors are in use: closing idle connections, and "
                "answering 503 when there are none. Raise the hard limit (ulimit -Hn)",
                limit,
            )


def _close_oldest(idle: _Idle, idle_seconds: float) -> int:
    idle_before, closed = time.monotonic() - idle_seconds, 0
    while idle and closed < _CLOSED_AT_ONCE:
        close, since = next(iter(idle.items()))
        if since > idle_before:
            break
        del idle[close]
        close()
        closed += 1
    return closed
