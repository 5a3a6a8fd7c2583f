"""Threads for the work on a request that would stall the event loop."""

import threading
from concurrent.futures import ThreadPoolExecutor

# The grammar compiler recurses through a schema's references. A schema that compiled in the trial
# process must not overflow a thread's stack here. Unused stack takes no physical memory.
_STACK_BYTES = 256 * 2**20


class ThreadPools:
    """Two pools, so that no prompt waits behind a slow grammar."""

    def __init__(self, count: int) -> None:
        self.text = ThreadPoolExecutor(count, thread_name_prefix="text")
        self.grammar = _with_large_stacks(count)

    def close(self) -> None:
        for pool in (self.text, self.grammar):
            pool.shutdown(wait=False, cancel_futures=True)


def _with_large_stacks(count: int) -> ThreadPoolExecutor:
    pool = ThreadPoolExecutor(count, thread_name_prefix="grammar")
    # The pool starts a thread only when the others are busy, so keep them busy until all exist.
    started = threading.Event()
    usual = threading.stack_size(_STACK_BYTES)
    try:
        for _ in range(count):
            pool.submit(started.wait)
    finally:
        threading.stack_size(usual)
        started.set()
    return pool
