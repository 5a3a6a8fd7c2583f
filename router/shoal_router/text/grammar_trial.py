"""Tries a grammar in a process of its own, before the router compiles it.

The compiler is native code that cannot be interrupted, and some grammars take it minutes or
gigabytes. One that would is refused at the cost of that process alone. A helper process forks one
for each grammar, which is far quicker than starting Python again.
"""

import os
import pickle
import resource
import signal
import subprocess
import sys
from contextlib import suppress
from typing import NoReturn

from llguidance import LLMatcher, LLTokenizer

MAX_COMPILE_BYTES = 2**30

# How a trial dies when it runs out of time, of memory (a failed allocation aborts) or of stack.
_LIMIT_SIGNALS = {signal.SIGPROF, signal.SIGKILL, signal.SIGABRT, signal.SIGSEGV}


class TrialRunner:
    """For one thread at a time. Its helper starts on first use, and ends when this process does."""

    def __init__(self, cpu_seconds: float) -> None:
        self._cpu_seconds = cpu_seconds  # not wall time, so that load does not change a verdict
        self._helper: subprocess.Popen[bytes] | None = None

    def is_affordable(self, source: str) -> bool:
        """Raises OSError if the trial cannot be run."""
        if self._helper is None or self._helper.poll() is not None:
            self._helper = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(self._cpu_seconds)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # so that Ctrl-C does not reach it while the router drains
            )
        requests, replies = self._helper.stdin, self._helper.stdout
        assert requests and replies
        pickle.dump(source, requests)
        requests.flush()
        status = int(replies.readline() or 1)
        if status and -status not in _LIMIT_SIGNALS:
            raise OSError(f"the trial of a grammar ended with status {status}")
        return not status

    def close(self) -> None:
        if self._helper:
            self._helper.kill()
            self._helper.wait()


def _serve(cpu_seconds: float) -> None:
    """The helper: answers each source on stdin with the exit status of its trial."""
    tokenizer = LLTokenizer("byte")
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        source = pickle.load(sys.stdin.buffer)
        if not (pid := os.fork()):
            _compile_within_limits(tokenizer, source, cpu_seconds)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


def _compile_within_limits(tokenizer: LLTokenizer, source: str, cpu_seconds: float) -> NoReturn:
    for limit, value in [(resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, MAX_COMPILE_BYTES)]:
        with suppress(ValueError):  # the limit is lower already
            resource.setrlimit(limit, (value, value))
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    LLMatcher(tokenizer, source, log_level=0).compute_bitmask()
    os._exit(0)


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
