"""Prometheus metrics."""

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Metrics:
    def render(self) -> bytes:
        """The body of /metrics."""
        raise NotImplementedError

    def count_refusal(self, err: str) -> None:
        """Counts a request that an API refused before `Engine.prepare`: validation or template."""
        raise NotImplementedError
