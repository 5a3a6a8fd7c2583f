"""One short round of the soak, in which the features meet. `make soak` also watches the memory."""

import pytest

from tests.checks.soak.agents import agent
from tests.checks.soak.model import make_model
from tests.checks.soak.run import soak_of
from tests.support.loops import run

pytestmark = pytest.mark.slow


def test_every_call_ends_once_and_answers_as_it_would_alone(tmp_path):
    with soak_of(make_model(tmp_path), seed=0, kills=1) as soak:
        run(soak.run_round(8, kill=True))
        run(soak.run_round(8))
        soak.inspect_idle()
        # Each replay has its own limit: how long they all take depends on the machine's load.
        assert run(soak.replay_alone(), seconds=None) and soak.answers[agent.__name__]
        soak.check_log()
        assert soak.faults == []
