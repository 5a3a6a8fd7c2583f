"""Keeps glibc from holding on to freed memory, such as the temporary copies that loading makes."""

import ctypes
import time

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)
_mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)
_M_ARENA_MAX = -8
# Taking the same pages back for every matrix would double the time of packing.
_INTERVAL_SECONDS = 0.25

_last_trimmed = 0.0


def trim_heap(*, at_once: bool = False) -> None:
    global _last_trimmed
    if at_once or time.monotonic() - _last_trimmed >= _INTERVAL_SECONDS:
        _malloc_trim(0)
        _last_trimmed = time.monotonic()


def share_arenas() -> None:
    """Call it before threads start. Each would keep its largest buffer in an arena of its own."""
    _mallopt(_M_ARENA_MAX, 2)
