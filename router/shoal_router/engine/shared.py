"""What the engines of one router have in common."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

from shoal_router.engine.salts import CacheResets
from shoal_router.offload import Offloader

T = TypeVar("T")


class Shared:
    def __init__(self, threads: int, *, on_demand: bool = False) -> None:
        self.on_demand = on_demand  # whether models load and unload while the router runs
        self.offloader = Offloader(threads)
        self.cache_resets = CacheResets()
        self.busy_checks: set[Callable[[], bool]] = set()  # one for each engine
        self.offloader.large_lane.should_rest = lambda: any(each() for each in self.busy_checks)
        # One thread, since transformers' lazy imports fail when two run at once.
        self._loading = ThreadPoolExecutor(1, "loading")

    async def while_loading(self, work: Callable[[], T]) -> T:
        """Runs a slow part of a model's start, where it holds up no other model's requests."""
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._loading, copy_context().run, work)

    def close(self) -> None:
        self._loading.shutdown(wait=False, cancel_futures=True)
        self.offloader.close()
