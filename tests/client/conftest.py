import pytest

from tests.client.stand_in import serve


@pytest.fixture
def stand_in():
    with serve() as running:
        yield running


@pytest.fixture(autouse=True)
def no_ambient_server(monkeypatch):
    monkeypatch.delenv("SHOAL_SERVER", raising=False)
    monkeypatch.delenv("SHOAL_API_KEY", raising=False)
