import random

import pytest

from shoal import InvalidRequestError, OverloadedError, UnavailableError
from shoal._responses import to_response
from shoal._window import LOOKAHEAD, Window
from shoal_proto import generation_pb2 as pb

ANSWER = to_response(pb.GenerateResponse())


@pytest.mark.parametrize("seed", range(40))
def test_every_item_finishes_once_within_the_bounds(seed):
    rng = random.Random(seed)
    limit, total = rng.randint(1, 5), rng.randint(0, 200)
    window, added, in_flight, finished, now = Window(limit), 0, [], [], 0.0
    while not window.done:
        while window.wants_item:
            item = InvalidRequestError() if rng.random() < 0.1 else pb.GenerateRequest()
            window.add(item if added < total else None)
            added += added < total
        in_flight += [index for index, _ in window.sendable(now)]
        finished += [index for index, _ in window.finished()]
        assert len(in_flight) == len(set(in_flight)) <= limit
        assert added - min(set(range(added + 1)) - set(finished)) <= LOOKAHEAD * limit
        if in_flight:  # the newest is favoured, so that old ones straggle
            index = in_flight.pop(-1 if rng.random() < 0.98 else 0)
            window.record_outcome(index, OverloadedError() if rng.random() < 0.1 else ANSWER, now)
        elif not window.done:
            now += window.seconds_to_wait(now) + 1e-9
    assert sorted(finished) == list(range(total))


def filled(limit):
    window = Window(limit)
    while window.wants_item:
        window.add(pb.GenerateRequest())
    assert len(list(window.sendable(0))) == limit
    return window


def test_a_burst_of_refusals_halves_the_load_once_and_pauses():
    window = filled(8)
    for index in range(8):
        window.record_outcome(index, OverloadedError(), now=1)
    assert list(window.sendable(1)) == []
    assert [index for index, _ in window.sendable(1.01 + window.seconds_to_wait(1))] == [0, 1, 2, 3]


def test_a_fault_of_the_server_is_no_outcome():
    with pytest.raises(UnavailableError):
        filled(1).record_outcome(0, UnavailableError(), now=0)
