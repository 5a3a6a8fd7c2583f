"""A command's process from start to exit, and its end of the line to a parent (see `child.py`).

A process with a parent never outlives it: the line closes however the parent dies.
"""

import contextlib
import ctypes
import json
import logging
import os
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from shoal_launcher import logs
from shoal_launcher.errors import LaunchError
from shoal_launcher.settings.declarations import Settings

SOCKET_VARIABLE = "SHOAL_PARENT_FD"
FOLDER_VARIABLE = "SHOAL_PARENT_FOLDER"

logger = logging.getLogger(__name__)


class Parent:
    """Whoever started this process as a `Child`. A shell is no such parent, and hears nothing."""

    def __init__(self) -> None:
        descriptor = os.environ.pop(SOCKET_VARIABLE, None)
        self._folder = os.environ.pop(FOLDER_VARIABLE, None)
        self._line = socket.socket(fileno=int(descriptor)) if descriptor else None
        if self._line:
            self._line.set_inheritable(False)
            _thaw_when_parent_dies()
            threading.Thread(target=self._watch, args=[self._line], daemon=True).start()

    def tell(self, kind: str, **details: Any) -> bool:
        """Returns whether there is a parent to hear it."""
        if self._line is None:
            return False
        try:
            self._line.sendall(json.dumps([kind, details]).encode() + b"\n")
        except OSError:
            self._follow()
        return True

    def _watch(self, line: socket.socket) -> None:
        with contextlib.suppress(OSError):
            line.recv(1)
        self._follow()

    def _follow(self) -> NoReturn:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        os._exit(1)


def _thaw_when_parent_dies() -> None:
    """A stopped process cannot see its line close."""
    if sys.platform == "linux":
        pr_set_pdeathsig = 1
        ctypes.CDLL(None).prctl(pr_set_pdeathsig, ctypes.c_ulong(signal.SIGCONT))


@contextlib.contextmanager
def process(
    settings: Settings,
    role: str,
    rank: int | None = None,
    expected: tuple[type[Exception], ...] = (),
) -> Iterator[Parent]:
    """Runs the body as the whole of this process. An expected error ends it with a single line."""
    parent = Parent()
    status = 1
    expected = (LaunchError, *expected)
    try:
        logs.configure(settings, role, rank)
        yield parent
        status = 0
    except expected as error:
        if not parent.tell("gave_up", reason=str(error)):
            logger.critical("%s", error)
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else 1
    except KeyboardInterrupt:
        status = 130
    except Exception as error:
        logger.exception("Unexpected error")
        parent.tell("gave_up", reason=f"{type(error).__name__}: {error}")
    leave(status)


def leave(status: int) -> NoReturn:
    """Exits now. Tearing down torch takes a second, and a stuck thread would hold it for ever."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, RuntimeError):
            stream.flush()
    os._exit(status)


def on_stop_signals(handler: Callable[[int], None]) -> None:
    """SIGINT, SIGTERM and, unless nohup has switched it off, SIGHUP."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    for number in numbers:
        signal.signal(number, lambda number, _: handler(number))
