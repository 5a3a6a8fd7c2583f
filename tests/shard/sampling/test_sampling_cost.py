"""A row's options cost that row alone. Work is counted in tensor elements, and never timed."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from shoal_shard.hardware.staging import Staging
from shoal_shard.sampling import sampler
from shoal_shard.sampling.draws import Draw
from shoal_shard.sampling.processors.base import Processor
from tests.support.shard.driver import DEFAULTS, make_backend
from tests.support.shard.sampling import VOCAB, bitmask, random_logits, request, sample

OPTIONS = {
    "top_n": 20,
    "typical_p": 0.9,
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.5,
    "presence_penalty": 0.5,
    "min_p": 0.1,
    "temperature": 0.7,
    "top_p": 0.9,
    "top_k": 5,
    "watermark": 1,
    "bias": {3: 1.0},
    "mask": bitmask([1, 1000]),
}


class CountElements(TorchFunctionMode):
    """Adds up the results of torch's operations, other than views and writes through an index."""

    total = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        indexed = function.__name__ == "index_copy_"
        if isinstance(result, torch.Tensor) and result._base is None and not indexed:
            self.total += result.numel()
        return result


def elements(backend, rows, options):
    """The work of sampling `rows` draws, one of which has these options."""
    requests = [request(raw=True, **options if row == 1 else {}) for row in range(rows)]
    draws = [Draw(i, each, i, 9, i, mask) for i, (each, _, mask) in enumerate(requests)]
    table, logits = torch.full((rows, 10), 3, dtype=torch.int32), random_logits(rows)
    staging = Staging(1 << 16, backend.hardware)
    run = sampler.Sampler(backend, DEFAULTS, [2]).stage(draws, table, staging)
    with CountElements() as count:
        run(logits)
    return count.total


@pytest.mark.parametrize("name", OPTIONS)
def test_one_rows_option_adds_no_pass_over_the_other_rows(name):
    backend, options = make_backend("reference", threads=1), {name: OPTIONS[name]}
    few, many = (elements(backend, rows, options) - elements(backend, rows, {}) for rows in (2, 42))
    assert few > 0
    assert many - few < 40 * VOCAB / 10


def test_a_processor_that_does_not_say_who_uses_it_still_works(monkeypatch):
    class Negate(Processor):
        def stage(self, draws, staging):
            return staging.put_floats([draw.sequence.parameters.get("sign", 1) for draw in draws])

        def apply(self, logits, argument, history):
            logits *= argument[:, None]

    monkeypatch.setattr(sampler, "PROCESSORS", (Negate, *sampler.PROCESSORS))
    logits, requests = random_logits(3), [request(), request(sign=-1), request(temperature=2)]
    found = sample(make_backend("reference", threads=1), logits, requests)[0]
    assert torch.equal(found, logits * torch.tensor([[1], [-1], [0.5]]))
