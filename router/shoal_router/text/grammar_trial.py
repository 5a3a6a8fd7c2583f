"""Tries a grammar in a process of its own, before the router compiles it.

The compiler is native code that cannot be interrupted, and some grammars take it minutes or
gigabytes. One that would is refused at the cost of this process alone.
"""

import resource
import signal
import subprocess
import sys
from contextlib import suppress

from llguidance import LLMatcher, LLTokenizer

MAX_COMPILE_SECONDS = 2  # of CPU time, so that the machine's load does not change the verdict
MAX_COMPILE_BYTES = 2**30

# How the trial dies when it runs out of time, of memory (a failed allocation aborts) or of stack.
_LIMIT_SIGNALS = {signal.SIGKILL, signal.SIGXCPU, signal.SIGABRT, signal.SIGSEGV}


def is_affordable(source: str) -> bool:
    trial = subprocess.run(
        [sys.executable, "-P", "-m", __name__], input=source.encode(), capture_output=True
    )
    if -trial.returncode in _LIMIT_SIGNALS:
        return False
    trial.check_returncode()
    return True


def _compile_within_limits() -> None:
    for limit, value in [
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, MAX_COMPILE_SECONDS),
        (resource.RLIMIT_AS, MAX_COMPILE_BYTES),
    ]:
        with suppress(ValueError):  # the limit is lower already
            resource.setrlimit(limit, (value, value))
    source = sys.stdin.buffer.read().decode()
    LLMatcher(LLTokenizer("byte"), source, log_level=0).compute_bitmask()


if __name__ == "__main__":
    _compile_within_limits()
