"""What only a GPU can check. `make test-gpu` runs these; they need no network."""

import os

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def device():
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if os.environ["TRITON_INTERPRET"] != "0":
        pytest.skip("needs Triton's compiler and not its interpreter: run `make test-gpu`")
    return "cuda"
