"""The interpreter's kernel tests on the GPU, in bfloat16 too, and attention at real sizes."""

import random

import pytest
import torch

pytest.importorskip("triton")

from tests.shard.cuda.compile_kernels import SHAPES
from tests.shard.cuda.tensors import make_batch, make_spec
from tests.shard.cuda.test_kernels import *  # noqa: F403
from tests.shard.cuda.test_kernels import check_attention

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.mark.parametrize("shape", SHAPES)
def test_attention_at_real_sizes(device, shape):
    dtype, sizes = SHAPES[shape]
    spec = make_spec(**sizes, positions=8192, device=device)
    for entries in (1, 3, 40):
        counts = random.choices([1, 1, 1, 2, 5, 700], k=entries)
        spans = [(random.randrange(6000), count) for count in counts]
        check_attention(spec, make_batch(spans, padding=3, device=device), dtype, device)
