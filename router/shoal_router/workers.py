"""Threads for the work on a request that would stall the event loop."""

import threading
from concurrent.futures import ThreadPoolExecutor

# The grammar compiler recurses once for each level of a schema, and through its references. This
# holds the deepest grammar that the size limit admits. It is address space, not memory.
_STACK_BYTES = 256 * 2**20


def start_workers(count: int) -> ThreadPoolExecutor:
    workers = ThreadPoolExecutor(count, thread_name_prefix="validation")
    # The pool starts a thread only when the others are busy, so keep them busy until all exist.
    started = threading.Event()
    usual = threading.stack_size(_STACK_BYTES)
    try:
        for _ in range(count):
            workers.submit(started.wait)
    finally:
        threading.stack_size(usual)
        started.set()
    return workers
