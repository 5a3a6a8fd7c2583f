"""A signal is obeyed even if it does not interrupt the main thread's wait.

That happens when it comes just before the wait begins, or when another thread receives it.
"""

import os
import signal
import sys

import psutil
import pytest

from tests.support.e2e.harness import is_running, serve, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="thread ids")]


def terminate_through_another_thread(pid):
    """Linux offers a signal first to the thread whose id it was sent to."""
    os.kill(min(x.id for x in psutil.Process(pid).threads() if x.id != pid), signal.SIGTERM)


def test_the_launcher_stops(tiny_llama):
    with serve("--model-id", tiny_llama) as server:
        server.generate("a", max_new_tokens=1)
        terminate_through_another_thread(server.pid)
        assert server.wait_exit() == 0


def test_a_shard_stops(tiny_llama):
    with serve("--model-id", tiny_llama) as server:
        [shard] = server.shard_pids
        terminate_through_another_thread(shard)
        wait_until(lambda: not is_running(shard))
