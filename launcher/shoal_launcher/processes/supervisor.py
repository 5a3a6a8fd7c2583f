"""Starts the router and the shards, watches them, and stops them together.

- The router decides when a model loads and unloads. It is told when a model's shards have all
  exited, whatever the cause, exactly once for each start that it asked for.
- If the only model never unloads, its shards start with the router, and their failure is the end.
- Every wait for a child to start or exit has a timeout, which a pause of this process does not use
  up. No child outlives `run`.
- It polls no child: while the server is healthy, the supervisor waits on its queue of events.
"""

import logging
import signal
from collections.abc import Callable
from queue import Empty, SimpleQueue

from shoal_common.countdown import Countdown
from shoal_common.signals import LONGEST_WAIT_SECONDS
from shoal_launcher.errors import LaunchError
from shoal_launcher.processes.child import Child, ChildEvent, signal_and_wait
from shoal_launcher.processes.lifetime import on_stop_signals
from shoal_launcher.processes.server import ServerProcesses
from shoal_launcher.processes.shards import GRACE_SECONDS, Phase, Shards, ShardsGone
from shoal_launcher.settings.listing import Listing

logger = logging.getLogger(__name__)


class Outdated(Exception):
    """The Hub had a newer model before the server was ready, so the children were killed."""


class Supervisor:
    def __init__(self, listing: Listing, on_ready: Callable[[int, int, str], None]) -> None:
        self._listing = listing
        self._settings = listing.models[0].settings  # for the flags that all models share
        self._on_demand = listing.budget is not None
        self._on_ready = on_ready
        self._events: SimpleQueue[ChildEvent] = SimpleQueue()

    def report_update(self, update: str) -> None:
        """Any thread may call it. A server that is already serving carries on."""
        self._events.put(ChildEvent("outdated", None, {"update": update}))

    def run(self) -> None:
        """Returns after a signal to stop. Raises LaunchError if the server fails, or Outdated."""
        on_stop_signals(
            lambda number: self._events.put(ChildEvent("signal", None, {"number": number}))
        )
        with ServerProcesses(self._listing, self._events) as self._processes:
            if self._wait_until_ready():
                self._serve()
                self._drain()

    def _next_event(self, deadline: Countdown | None, *, watches_shards: bool) -> ChildEvent:
        """Waits for the next event, skipping those of children that have been replaced."""
        while True:
            waits = [LONGEST_WAIT_SECONDS if deadline is None else deadline.next_wait()]
            for shards in self._processes.shards:
                if watches_shards and shards.deadline:
                    if not (wait := shards.deadline.next_wait()):
                        return ChildEvent("shards_overdue", None, {"model": shards.index})
                    waits.append(wait)
            try:
                event = self._events.get(timeout=min(waits))
            except Empty:
                if min(waits):
                    continue
                return ChildEvent("timeout")
            if event.child is None or event.child in self._processes.children:
                return event

    def _wait_until_ready(self) -> bool:
        """Waits until the router is ready. Returns False if a signal to stop comes first."""
        processes, deadline = self._processes, Countdown(self._settings.startup_timeout)
        imported: set[Child] = set()
        while True:
            match event := self._next_event(deadline, watches_shards=self._on_demand):
                case ChildEvent("ready", _, report):
                    self._on_ready(report["http_port"], report["grpc_port"], report["task"])
                    if not self._on_demand:
                        processes.shards[0].phase = Phase.SERVING
                    return True
                case ChildEvent("signal"):
                    return False
                case ChildEvent("outdated", _, report):
                    raise Outdated(report["update"])
                case ChildEvent("exited", processes.router):
                    blamed = processes.shards[0].root_cause(processes.router)
                    raise LaunchError(processes.explain_exit(blamed))
                case ChildEvent("timeout"):
                    raise LaunchError(
                        f"{processes.explain_slow_start(imported)} after --startup-timeout, "
                        f"{self._settings.startup_timeout:g} s"
                    )
                case ChildEvent("imported", Child() as child):
                    imported.add(child)
            self._handle(event)

    def _serve(self) -> None:
        """Handles the children's requests and failures until a signal to stop arrives."""
        processes = self._processes
        while True:
            match event := self._next_event(None, watches_shards=True):
                case ChildEvent("signal"):
                    return
                case ChildEvent("exited", processes.router):
                    dead = None if self._on_demand else processes.shards[0].dead
                    raise LaunchError(processes.explain_exit(dead or processes.router))
                case ChildEvent("outdated", _, report):
                    logger.warning("On the Hub, %s: restart to update", report["update"])
                case _:
                    self._handle(event)

    def _handle(self, event: ChildEvent) -> None:
        """For the events that are about a model's shards, or about the fork server."""
        processes = self._processes
        if processes.fork_server and event.child is processes.fork_server.child:
            self._on_fork_server(event)
        for shards in processes.shards:
            if event.details.get("model") == shards.index or event.child in shards.children:
                try:
                    self._on_shards(shards, event)
                except ShardsGone as gone:
                    self._end(shards, str(gone))

    def _on_shards(self, shards: Shards, event: ChildEvent) -> None:
        match event:
            case ChildEvent("start_shards"):
                self._processes.start(shards)
            case ChildEvent("spawn"):
                shards.start()
            case ChildEvent("model_loaded") if shards.phase is Phase.LOADING:
                shards.phase = Phase.SERVING
            case ChildEvent("stop_shards") if shards.phase is not Phase.ABSENT:
                shards.stop()
            case ChildEvent("shard_failed", _, report):
                shards.on_report(report["rank"], report["reason"])
            case ChildEvent("exited", Child() as child):
                shards.on_exit(child)
            case ChildEvent("shards_overdue"):
                shards.on_timeout()

    def _on_fork_server(self, event: ChildEvent) -> None:
        """If it exits, the models that were waiting start without it. The next load replaces it."""
        processes = self._processes
        assert processes.fork_server is not None
        if event.kind == "imported":
            processes.fork_server.is_ready = True
        else:
            logger.warning("%s", processes.fork_server.child.explain_exit("The fork server"))
            processes.fork_server = None
        for shards in processes.shards:
            if shards.phase is Phase.WANTED:
                self._handle(ChildEvent("spawn", None, {"model": shards.index}))

    def _end(self, shards: Shards, reason: str) -> None:
        """Kills what is left of a model's shards. Raises LaunchError if nothing can go on."""
        router = self._processes.router
        if self._on_demand:
            shards.kill()
            shards.phase = Phase.ABSENT
            router.send(f"shards_gone {shards.index}", reason=reason)
            return
        if shards.phase is Phase.SERVING:
            # The router counts nothing, and would wait for new shards unless it is told to stop.
            router.send_signal(signal.SIGTERM)
            shards.kill()
            router.wait(GRACE_SECONDS)  # so that it can give each open request its error
        raise LaunchError(reason)

    def _drain(self) -> None:
        """Lets the router finish its open requests, and then stops the shards."""
        allowed = self._settings.graceful_termination_timeout
        logger.info("Stopping; a second Ctrl-C quits at once")
        processes, router = self._processes, self._processes.router
        router.send_signal(signal.SIGTERM)
        deadline = Countdown(allowed + GRACE_SECONDS)
        while True:
            match event := self._next_event(deadline, watches_shards=self._on_demand):
                case ChildEvent("signal", _, {"number": signal.SIGINT}):
                    raise KeyboardInterrupt
                case ChildEvent("exited", processes.router) if router.status == 0:
                    signal_and_wait(processes.children, signal.SIGTERM, GRACE_SECONDS)
                    return
                case ChildEvent("exited", processes.router):
                    raise LaunchError(processes.explain_exit(router))
                case ChildEvent("timeout"):
                    raise LaunchError(f"the router had not stopped after {allowed:g} s: killed it")
                case _ if self._on_demand:  # open requests may be waiting for their models
                    self._handle(event)
