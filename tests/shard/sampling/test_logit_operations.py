"""Each back end's masks and rankings, against their plainest definitions."""

import math
import random

import pytest
import torch

from tests.support.shard.driver import make_backend

WIDTHS = [1, 7, 32, 128, 129, 1024, 5000]


@pytest.fixture(scope="module", params=["reference", "cpu"])
def backend(request):
    return make_backend(request.param, threads=2)


@pytest.mark.parametrize("seed", range(40))
def test_the_likeliest_tokens_are_those_of_a_stable_sort(backend, seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    width, count = rng.choice(WIDTHS), rng.choice([1, 2, 5, 20, 1024])
    logits = torch.randn(4, width + 3, generator=generator)[:, :width]
    logits[1] = logits[1].round()  # many ties, and zeros of both signs
    logits[2, torch.rand(width, generator=generator) > 0.002] = -math.inf
    logits[3] = logits[3].sort().values
    expected = logits.sort(descending=True, stable=True).indices[:, :count]
    assert torch.equal(backend.likeliest(logits, count), expected)


def test_logits_that_are_not_numbers_still_give_distinct_tokens(backend):
    logits = torch.full((2, 300), math.nan)
    logits[1, ::3] = torch.arange(100.0)
    for ids in backend.likeliest(logits, 9).tolist():
        assert len(set(ids) & set(range(300))) == 9


@pytest.mark.parametrize("seed", range(40))
def test_a_mask_rules_out_the_tokens_without_a_bit_and_touches_no_other(backend, seed):
    rng = random.Random(seed)
    width = rng.choice(WIDTHS)
    words = rng.randint(1, width // 32 + 2)
    masks = [
        [rng.choice([0, -1, -(2**31), rng.randrange(-(2**31), 2**31)]) for _ in range(words)]
        for _ in range(3)
    ]
    padded = torch.randn(3, width + 3, generator=torch.Generator().manual_seed(seed))
    expected = padded.tolist()
    for row, mask in zip(expected, masks, strict=True):
        for token in range(width):
            if token >= 32 * words or not mask[token // 32] >> token % 32 & 1:
                row[token] = -math.inf
    backend.keep_allowed(padded[:, :width], torch.tensor(masks, dtype=torch.int32))
    assert padded.tolist() == expected
