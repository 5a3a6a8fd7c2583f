import pytest

from tests.e2e.harness import SMOLLM, serve


@pytest.fixture(scope="session")
def server():
    """SmolLM2-135M-Instruct with default flags, shared by every test: leave it healthy and idle."""
    with serve("--model-id", SMOLLM) as shared:
        yield shared
