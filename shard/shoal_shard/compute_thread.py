"""The one thread that computes. It runs numbered calls in order, however they arrive.

After a call raises, nothing else runs: the ranks may no longer agree on anything.
"""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from shoal_proto import shard_pb2

_T = TypeVar("_T")


class OutOfOrder(Exception):
    """The call belongs to another epoch, or repeats a step."""


class _Task(NamedTuple):
    work: Callable[[], Any]
    order: shard_pb2.Order | None
    result: "Future[Any]"


class ComputeThread:
    def __init__(self) -> None:
        self.failure: BaseException | None = None
        self._watchers: set[Callable[[], None]] = set()
        self._jobs: SimpleQueue[_Task] = SimpleQueue()
        self._early: dict[int, _Task] = {}
        self._epoch: int | None = None
        self._next_step = 0
        self._busy_since: float | None = None
        threading.Thread(target=self._serve, name="compute", daemon=True).start()

    @property
    def busy_seconds(self) -> float:
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def run(self, work: Callable[[], _T], order: shard_pb2.Order | None = None) -> _T:
        """Waits for `work`, which runs in its turn if it has an order, and otherwise next."""
        result: Future[_T] = Future()
        self._jobs.put(_Task(work, order, result))
        return result.result()

    def begin_epoch(self, epoch: int) -> None:
        """To be called from inside `run`."""
        self._epoch, self._next_step = epoch, 0
        self._refuse_early(OutOfOrder(f"epoch {epoch} has begun"))

    def fail(self, error: BaseException) -> None:
        self.failure = self.failure or error
        for watcher in self._watchers.copy():
            watcher()

    @contextmanager
    def watch(self, on_failure: Callable[[], None]) -> Iterator[None]:
        self._watchers.add(on_failure)
        try:
            if self.failure:
                on_failure()
            yield
        finally:
            self._watchers.discard(on_failure)

    def _serve(self) -> None:
        while True:
            job = self._early.pop(self._next_step, None) or self._jobs.get()
            order = job.order
            if self.failure:
                job.result.set_exception(self.failure)
            elif order is None:
                self._execute(job)
            elif (
                order.epoch != self._epoch
                or order.step < self._next_step
                or order.step in self._early
            ):
                job.result.set_exception(
                    OutOfOrder(
                        f"got step {order.step} of epoch {order.epoch}, but step "
                        f"{self._next_step} of epoch {self._epoch} is next"
                    )
                )
            elif order.step > self._next_step:
                self._early[order.step] = job
            else:
                self._next_step += 1
                self._execute(job)

    def _execute(self, job: _Task) -> None:
        self._busy_since = time.monotonic()
        try:
            job.result.set_result(job.work())
        except BaseException as error:
            self.fail(error)
            job.result.set_exception(error)
            self._refuse_early(error)
        finally:
            self._busy_since = None

    def _refuse_early(self, error: BaseException) -> None:
        while self._early:
            self._early.popitem()[1].result.set_exception(error)
