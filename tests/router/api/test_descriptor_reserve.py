"""The reserve, against a table of descriptors that gives out the lowest free one."""

import heapq
from functools import partial

import pytest

from shoal_router.api.http import descriptors
from shoal_router.api.http.descriptors import DescriptorReserve

ROUTERS_OWN = 30


@pytest.mark.parametrize(("limit", "spare"), [(200, 20), (1024, 100), (4096, 100)])
def test_a_flood_of_idle_connections_never_uses_up_the_reserve(monkeypatch, limit, spare):
    monkeypatch.setattr(descriptors, "descriptor_limit", lambda: limit)
    reserve, free, highest = DescriptorReserve(), list(range(ROUTERS_OWN, limit)), 0
    for _ in range(3 * limit):
        descriptor = heapq.heappop(free)
        reserve.mark_idle(partial(heapq.heappush, free, descriptor), reserve.make_room(descriptor))
        highest = max(highest, descriptor)
    assert limit - highest > spare
