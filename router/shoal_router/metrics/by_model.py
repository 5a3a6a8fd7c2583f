"""Request metrics with a `model` label: the base model's name, or an adapter's.

A label never comes from a request, and an adapter's series go when the adapter does. So there are
never more labels than adapter slots, plus one.
"""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from shoal_router.request import Finish, FinishReason

_UNFINISHED = "unfinished"  # it failed, or its client left
_OUTCOMES = (*FinishReason, _UNFINISHED)
_SECONDS = [0.005 * 2**power for power in range(17)]


class ModelMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"shoal_model_{name}", meaning, ["model", *labels], registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            full_name = f"shoal_model_{name}_seconds"
            return Histogram(full_name, meaning, ["model"], buckets=_SECONDS, registry=registry)

        self._open = Gauge("shoal_model_requests_open", "Admitted", ["model"], registry=registry)
        self._ended = counter("requests", "Admitted requests that have ended", "outcome")
        self._prompt = counter("prompt_tokens", "Prompt tokens of requests that ran")
        self._cached = counter("prefix_hit_tokens", "Prompt tokens from the cache")
        self._generated = counter("generated_tokens", "New tokens")
        self._first_token = histogram("time_to_first_token", "From arrival")
        self._duration = histogram("request_duration", "Of finished requests")
        self._by_model_alone = (
            *(self._open, self._prompt, self._cached, self._generated),
            *(self._first_token, self._duration),
        )

    def add(self, model: str) -> None:
        """Makes the series exist before they first rise, so that `rate` sees that rise."""
        for metric in self._by_model_alone:
            metric.labels(model)
        for outcome in _OUTCOMES:
            self._ended.labels(model, outcome)

    def remove(self, model: str) -> None:
        for metric in self._by_model_alone:
            metric.remove(model)
        for outcome in _OUTCOMES:
            self._ended.remove(model, outcome)

    def count_start(self, model: str) -> None:
        self._open.labels(model).inc()

    def count_run(self, model: str, wait: float, *, prompt: int, cached: int, new: int) -> None:
        """For a request that got its first token, `wait` seconds after it arrived."""
        self._first_token.labels(model).observe(wait)
        self._prompt.labels(model).inc(prompt)
        self._cached.labels(model).inc(cached)
        self._generated.labels(model).inc(new)

    def count_end(self, model: str, finish: Finish | None) -> None:
        self._open.labels(model).dec()
        self._ended.labels(model, finish.reason if finish else _UNFINISHED).inc()
        if finish:
            self._duration.labels(model).observe(finish.total_seconds)
