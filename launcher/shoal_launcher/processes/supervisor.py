"""Starts the router and the shards, and sees that they end together.

- The router decides which rank failed. Shards are killed only once it has said, or has had time
  to: killing a survivor sooner would make that one look guilty.
- Shards are replaced as a group, since a survivor may be stuck in a collective.
- Every wait for a child is bounded, and no child outlives `run`.
- While all is well, nothing here wakes up.
"""

import logging
import signal
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from shoal_launcher.errors import LaunchError
from shoal_launcher.processes.child import Child, ChildEvent
from shoal_launcher.processes.lifetime import on_stop_signals
from shoal_launcher.processes.server import ServerProcesses
from shoal_launcher.settings.declarations import Settings

# For a child to do what takes it a moment on an idle machine: report a failure, or exit.
GRACE_SECONDS = 5.0

logger = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, settings: Settings, on_ready: Callable[[int, int], None]) -> None:
        self._settings = settings
        self._on_ready = on_ready
        self._events: SimpleQueue[ChildEvent] = SimpleQueue()

    def run(self) -> None:
        """Returns after a stop that was asked for. Raises LaunchError after any other."""
        on_stop_signals(
            lambda number: self._events.put(ChildEvent("signal", None, {"number": number}))
        )
        with ServerProcesses(self._settings, self._events) as self._group:
            if self._start():
                self._serve()
                self._drain()

    def _next(self, deadline: float | None) -> ChildEvent:
        """The next event, leaving out those of shards that have been replaced."""
        while True:
            timeout = None if deadline is None else max(0.0, deadline - time.monotonic())
            try:
                event = self._events.get(timeout=timeout)
            except Empty:
                return ChildEvent("timeout")
            if event.child is None or event.child in self._group.children:
                return event

    def _start(self) -> bool:
        """Waits until the router is ready. False if told to stop first."""
        deadline = time.monotonic() + self._settings.startup_timeout
        imported: set[Child] = set()
        while True:
            match self._next(deadline):
                case ChildEvent("ready", _, ports):
                    self._on_ready(ports["http_port"], ports["grpc_port"])
                    return True
                case ChildEvent("signal"):
                    return False
                case ChildEvent("imported", Child() as shard):
                    imported.add(shard)
                case ChildEvent("exited", Child() as child):
                    raise LaunchError(self._group.post_mortem(self._first_cause(child)))
                case ChildEvent("timeout"):
                    raise LaunchError(
                        f"{self._group.stragglers(imported)} after --startup-timeout, "
                        f"{self._settings.startup_timeout:g} s"
                    )

    def _first_cause(self, child: Child) -> Child:
        """A child that died without a word is why the others gave up, whichever ended first."""
        if child.reason:
            for shard in self._group.shards:
                if shard.wait(0.05) and not shard.reason:
                    return shard
        return child

    def _serve(self) -> None:
        """Returns when told to stop."""
        restarts = 0
        dead: Child | None = None  # a shard that the router has not reported yet
        deadline = None
        while True:
            match self._next(deadline):
                case ChildEvent("signal"):
                    return
                case ChildEvent("exited", self._group.router):
                    raise LaunchError(self._group.post_mortem(dead or self._group.router))
                case ChildEvent("exited", Child() as shard) if dead is None:
                    dead, deadline = shard, time.monotonic() + GRACE_SECONDS
                    continue
                case ChildEvent("shard_failed", _, report):
                    failure = self._failure(report["rank"], report["reason"])
                case ChildEvent("timeout") if dead:
                    failure = self._group.post_mortem(dead)
                case _:
                    continue
            restarts += 1
            self._restart(failure, restarts)
            dead = deadline = None

    def _failure(self, rank: int, reason: str) -> str:
        """How a rank died if it has, since the router saw only a connection close."""
        shard = self._group.shards[rank]
        if shard.wait(0.2):
            return f"{self._group.post_mortem(shard)}; the router saw: {reason}"
        return f"shard rank {rank} failed: {reason}"

    def _restart(self, failure: str, attempt: int) -> None:
        self._group.kill_shards()
        limit = self._settings.max_shard_restarts
        if attempt > limit:
            # The router may not know: it cannot count shards that died before it met them.
            self._group.router.send_signal(signal.SIGTERM)
            self._group.router.wait(GRACE_SECONDS)  # to give each open request its error
            raise LaunchError(failure)
        logger.warning("Restarting the shards (%d of %d): %s", attempt, limit, failure)
        self._group.start_shards()

    def _drain(self) -> None:
        allowed = self._settings.graceful_termination_timeout
        logger.info("Stopping; a second Ctrl-C quits at once")
        router = self._group.router
        router.send_signal(signal.SIGTERM)
        deadline = time.monotonic() + allowed + GRACE_SECONDS
        while True:
            match self._next(deadline):
                case ChildEvent("signal", _, {"number": signal.SIGINT}):
                    raise KeyboardInterrupt
                case ChildEvent("exited", self._group.router) if router.status == 0:
                    self._group.stop_shards(GRACE_SECONDS)
                    return
                case ChildEvent("exited", self._group.router):
                    raise LaunchError(self._group.post_mortem(router))
                case ChildEvent("timeout"):
                    raise LaunchError(f"the router had not stopped after {allowed:g} s: killed it")
