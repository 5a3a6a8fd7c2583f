"""The processes of one server, and the private folder in which they find each other."""

import contextlib
import logging
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import Self

import psutil

from shoal_launcher.errors import LaunchError
from shoal_launcher.processes.child import Child, ChildEvent, shoal_command
from shoal_launcher.processes.lifetime import FOLDER_VARIABLE
from shoal_launcher.settings.declarations import Settings
from shoal_launcher.settings.flags import Role
from shoal_launcher.settings.options import child_arguments, child_environment

# A socket's whole path must fit in about 104 bytes.
LONGEST_PREFIX = 80
# A killed process can linger in the kernel, in a GPU driver for one.
KILL_SECONDS = 30.0

logger = logging.getLogger(__name__)


def make_private_folder(prefix: Path | None) -> Path:
    prefix = (prefix or _default_prefix()).absolute()
    if len(os.fsencode(prefix)) > LONGEST_PREFIX:
        raise LaunchError(f"--shard-uds-path {prefix} is over {LONGEST_PREFIX} bytes: shorten it")
    try:
        return Path(tempfile.mkdtemp(prefix=f"{prefix.name}-", dir=prefix.parent))
    except OSError as error:
        raise LaunchError(
            f"cannot make a folder for sockets in {prefix.parent}: {error.strerror}; "
            "choose another --shard-uds-path"
        ) from None


def _default_prefix() -> Path:
    with contextlib.suppress(FileNotFoundError):  # nothing is writable, as the caller will report
        prefix = Path(tempfile.gettempdir(), "shoal")
        if len(os.fsencode(prefix)) <= LONGEST_PREFIX:
            return prefix
    return Path("/tmp/shoal")


class ServerProcesses:
    """Entering starts everything at once, so that imports overlap. Leaving leaves nothing."""

    router: Child

    def __init__(self, settings: Settings, events: SimpleQueue[ChildEvent]) -> None:
        self._settings = settings
        self._events = events
        self._generation = 0
        self.shards: list[Child] = []

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as cleanup:
            self._folder = make_private_folder(self._settings.shard_uds_path)
            cleanup.callback(shutil.rmtree, self._folder, ignore_errors=True)
            self._sockets = [self._folder / f"shard-{r}" for r in range(self._settings.world_size)]
            cleanup.callback(self.kill_shards)
            self.start_shards()
            addresses = tuple(f"unix:{path}" for path in self._sockets)
            self.router = self._spawn(Role.ROUTER, replace(self._settings, shards=addresses))
            cleanup.callback(_kill, [self.router])
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def children(self) -> list[Child]:
        return [self.router, *self.shards]

    def start_shards(self) -> None:
        self._generation += 1
        rendezvous = f"file://{self._folder}/rendezvous-{self._generation}"
        self.shards = []
        for rank, path in enumerate(self._sockets):
            path.unlink(missing_ok=True)
            settings = replace(self._settings, listen=f"unix:{path}", rendezvous=rendezvous)
            self.shards.append(self._spawn(Role.SHARD, settings, rank))

    def stop_shards(self, timeout: float) -> None:
        _signal_and_wait(self.shards, signal.SIGTERM, timeout)

    def kill_shards(self) -> None:
        _kill(self.shards)

    def _spawn(self, role: Role, settings: Settings, rank: int | None = None) -> Child:
        name = "router" if rank is None else "shard"
        command = [*shoal_command(), name, *([] if rank is None else ["--rank", str(rank)])]
        return Child(
            command + child_arguments(settings, role),
            child_environment(settings, role) | {FOLDER_VARIABLE: str(self._folder)},
            self._events,
            on_stderr=lambda text: logger.info("%s", text, extra={"role": name, "rank": rank}),
        )

    def _name(self, child: Child) -> str:
        return "the router" if child is self.router else f"shard rank {self.shards.index(child)}"

    def _show_stderr(self, child: Child) -> None:
        if child.stderr_tail:
            detail = "\n".join(child.stderr_tail.copy())
            logger.error("The stderr of %s ends:", self._name(child), extra={"detail": detail})

    def post_mortem(self, child: Child) -> str:
        """One line on how a child ended. If it gave no reason, the end of its stderr is logged."""
        if child.reason is None:
            self._show_stderr(child)
        elif child is self.router:
            return child.reason
        return f"{self._name(child)} {child.ending()}"

    def stragglers(self, imported: Collection[Child]) -> str:
        """Who is holding up the start: those furthest behind, for whom the rest are waiting."""
        stages = {
            "still frozen": [child for child in self.children if _is_frozen(child)],
            "still starting": [shard for shard in self.shards if shard not in imported],
            "still loading": [
                shard
                for shard, path in zip(self.shards, self._sockets, strict=True)
                if not path.exists()
            ],
            "still warming the shards up": [self.router],
        }
        stage, late = next((stage, late) for stage, late in stages.items() if late)
        for child in late:
            self._show_stderr(child)
        return f"{' and '.join(map(self._name, late))} {'were' if late[1:] else 'was'} {stage}"


def _is_frozen(child: Child) -> bool:
    try:
        return psutil.Process(child.pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def _kill(children: Collection[Child]) -> None:
    _signal_and_wait(children, signal.SIGKILL, KILL_SECONDS)


def _signal_and_wait(children: Collection[Child], number: int, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    for child in children:
        child.send_signal(number)
    for child in children:
        child.wait(max(0.0, deadline - time.monotonic()))
