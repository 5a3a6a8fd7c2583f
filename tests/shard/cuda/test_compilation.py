"""Every kernel compiles for Ampere and Hopper, once, and fits the smallest of those cards."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

import pytest

from shoal_shard.backends.cuda import kernels

# For one program: 163 KiB on an A100 and 227 KiB on an H100, but 99 KiB on an A10, L4 or RTX card.
SHARED_MEMORY = 99 * 1024
SHAPES = {80: ["llama", "phi"], 90: ["llama", "gemma"]}


def compile_for(capability):
    """In another process, as this one has Triton's interpreter."""
    module = "tests.shard.cuda.compile_kernels"
    run = subprocess.run(
        [sys.executable, "-m", module, str(capability), *SHAPES[capability]],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


@pytest.fixture(scope="module")
def compiled():
    with ThreadPoolExecutor() as pool:
        return dict(zip(SHAPES, pool.map(compile_for, SHAPES), strict=True))


def launched_kernels():
    """The names that some launcher indexes with a grid."""
    for found in iter_modules(kernels.__path__, f"{kernels.__name__}."):
        module = import_module(found.name)
        source = Path(module.__file__).read_text()
        yield from (name for name in vars(module) if f"    {name}[" in source)


@pytest.mark.parametrize("capability", SHAPES)
def test_every_kernel_compiles_and_fits(compiled, capability):
    assert {kernel["name"] for kernel in compiled[capability]} == set(launched_kernels())
    assert [k for k in compiled[capability] if k["shared_memory"] > SHARED_MEMORY] == []


@pytest.mark.parametrize("capability", SHAPES)
def test_no_batch_size_compiles_a_kernel_again(compiled, capability):
    assert [kernel["name"] for kernel in compiled[capability] if kernel["late"]] == []


def test_16_bit_attention_uses_tensor_cores(compiled):
    assert all(k["tensor_cores"] for k in compiled[90] if k["name"].startswith("_attend"))
