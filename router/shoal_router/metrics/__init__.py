"""Prometheus metrics: TGI's under TGI's names, and Shoal's own under `shoal_`."""

import re
from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Summary, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.process_collector import ProcessCollector
from prometheus_client.registry import Collector

from shoal_proto.shard_types import StepResult
from shoal_router.capacity import Capacity
from shoal_router.info import EngineInfo
from shoal_router.metrics.by_model import ModelMetrics
from shoal_router.metrics.caches import CacheMetrics
from shoal_router.metrics.gateways import GatewayGauges
from shoal_router.request import Finish
from shoal_router.scheduling.plan import Plan
from shoal_router.scheduling.scheduler import Scheduler

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_DURATIONS = [0.0001 * 1.5**power for power in range(1, 36)]
_FAILURES = ("validation", "overloaded", "template", "generation", "incomplete", "dropped")
_METHODS = ("prefill", "decode")

# prometheus_client ends each counter's name with _total, and adds _created series. TGI does not.
_TGI_TOTAL = re.compile(rb"^((?:# \w+ )?tgi_\w+)_total\b", re.MULTILINE)
_CREATED = re.compile(rb"^(?:# \w+ )?\w+_created\b.*\n", re.MULTILINE)


def render_as_tgi(collector: Collector) -> bytes:
    return _TGI_TOTAL.sub(rb"\1", _CREATED.sub(b"", generate_latest(collector)))


class Metrics:
    def __init__(
        self, info: EngineInfo, scheduler: Scheduler, slots: Capacity, gateways: GatewayGauges
    ) -> None:
        self._registry = CollectorRegistry()
        self._registry.register(gateways)
        self.by_model = ModelMetrics(self._registry)
        self.caches = CacheMetrics(self._registry)
        self._registry.register(_State(info, scheduler, slots))
        ProcessCollector(registry=self._registry)
        self._declare_requests(info)
        self._declare_steps()
        self._num_shards = info.num_shards
        self._shard_up = Gauge(
            "shoal_shard_up", "Whether the rank is serving", ["rank"], registry=self._registry
        )
        self._shard_failures = self._counter("shoal_shard_failures", "By the rank at fault", "rank")
        self._restarts = self._counter("shoal_shard_restarts", "Recoveries of the shard group")
        self._set_shards_up(True)

    def render(self) -> bytes:
        """The body of /metrics."""
        return render_as_tgi(self._registry)

    def collect(self) -> list[Metric]:
        return list(self._registry.collect())

    def count_refusal(self, err: str) -> None:
        """Counts a request that was refused before `Engine.prepare`."""
        self.count_request()
        self.count_failure(err)

    def count_request(self) -> None:
        self._requests.inc()

    def count_failure(self, err: str, count: int = 1) -> None:
        self._failures.labels(err).inc(count)

    def observe_prepared(self, prompt_tokens: int, max_new_tokens: int) -> None:
        self._input_length.observe(prompt_tokens)
        self._max_new_tokens.observe(max_new_tokens)

    def observe_first_token(self, seconds: float) -> None:
        self._first_token.observe(seconds)

    def observe_finish(self, finish: Finish, accepted_tokens: int) -> None:
        self._successes.inc()
        self._duration.observe(finish.total_seconds)
        self._validation.observe(finish.validation_seconds)
        self._queue.observe(finish.queue_seconds)
        self._inference.observe(finish.inference_seconds)
        self._per_token.observe(finish.inference_seconds / max(finish.generated_tokens, 1))
        self._generated.observe(finish.generated_tokens)
        self._skipped.observe(accepted_tokens)

    def observe_step(self, plan: Plan, result: StepResult, seconds: float) -> None:
        self._observe_step[_method(plan)](result, seconds)
        if plan.admitted:
            self._next_size.observe(len(plan.admitted))
        if plan.num_chunks and plan.num_decoding:
            self._concats.inc()
            self._concat_duration.observe(0)

    def observe_filter(self, seconds: float) -> None:
        self._filter_duration.observe(seconds)

    def count_failed_step(self, plan: Plan) -> None:
        self._steps.labels(_method(plan)).inc()
        self._step_failures.labels(_method(plan)).inc()

    def count_shard_failure(self, rank: int) -> None:
        self._shard_failures.labels(rank).inc()
        self._set_shards_up(False)

    def count_restart(self) -> None:
        self._restarts.inc()
        self._set_shards_up(True)

    def _set_shards_up(self, up: bool) -> None:
        for rank in range(self._num_shards):
            self._shard_up.labels(rank).set(up)
            self._shard_failures.labels(rank)  # so that the series exists before it first rises

    def _declare_requests(self, info: EngineInfo) -> None:
        counter, histogram = self._counter, self._histogram
        self._requests = counter("tgi_request_count", "Requests received")
        self._successes = counter("tgi_request_success", "Requests finished")
        self._failures = counter("tgi_request_failure", "Requests that did not finish", "err")
        for err in _FAILURES:
            self._failures.labels(err)
        self._duration = histogram("tgi_request_duration", "Seconds in all")
        self._validation = histogram("tgi_request_validation_duration", "Seconds validating")
        self._queue = histogram("tgi_request_queue_duration", "Seconds until the first step")
        self._inference = histogram("tgi_request_inference_duration", "Seconds from the first step")
        self._per_token = histogram("tgi_request_mean_time_per_token_duration", "Seconds a token")
        self._first_token = histogram("shoal_time_to_first_token_seconds", "From arrival")
        inputs, totals = _hundredths(info.max_input_tokens), _hundredths(info.max_total_tokens)
        self._input_length = histogram("tgi_request_input_length", "Prompt tokens", buckets=inputs)
        self._generated = histogram("tgi_request_generated_tokens", "New tokens", buckets=totals)
        self._max_new_tokens = histogram("tgi_request_max_new_tokens", "Asked for", buckets=totals)
        self._skipped = Summary(
            "tgi_request_skipped_tokens", "Draft tokens accepted", registry=self._registry
        )

    def _declare_steps(self) -> None:
        counter, histogram = self._counter, self._histogram
        self._steps = counter("tgi_batch_inference_count", "Steps", "method")
        self._step_successes = counter("tgi_batch_inference_success", "Steps answered", "method")
        self._step_failures = counter("tgi_batch_inference_failure", "Steps lost", "method")
        self._step_duration = histogram("tgi_batch_inference_duration", "Round trip", "method")
        self._forward = histogram("tgi_batch_forward_duration", "Forward pass", "method")
        self._sampling = histogram("tgi_batch_decode_duration", "Sampling", "method")
        self._filter_duration = histogram(
            "tgi_batch_filter_duration", "FilterBatch", "method"
        ).labels("decode")
        self._concats = counter(
            "tgi_batch_concat", "Steps that mix chunks and streams", "reason"
        ).labels("chunking")
        self._concat_duration = histogram(
            "tgi_batch_concat_duration", "Always 0: joining a batch moves nothing", "method"
        ).labels("decode")
        self._next_size = histogram(
            "tgi_batch_next_size", "Sequences that join in one step", buckets=range(1, 1025)
        )
        self._observe_step = {method: self._step_observer(method) for method in _METHODS}

    def _step_observer(self, method: str) -> Callable[[StepResult, float], None]:
        """Looks the label up once, since that costs more than counting does."""
        steps, successes = self._steps.labels(method), self._step_successes.labels(method)
        duration = self._step_duration.labels(method)
        forward, sampling = self._forward.labels(method), self._sampling.labels(method)
        self._step_failures.labels(method)

        def observe(result: StepResult, seconds: float) -> None:
            steps.inc()
            successes.inc()
            duration.observe(seconds)
            forward.observe(result.forward_seconds)
            sampling.observe(result.sampling_seconds)

        return observe

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, registry=self._registry)

    def _histogram(
        self, name: str, meaning: str, *labels: str, buckets: Sequence[float] = _DURATIONS
    ) -> Histogram:
        return Histogram(name, meaning, labels, buckets=buckets, registry=self._registry)


class _State(Collector):
    """Figures that the scheduler and the request slots keep anyway, read at each scrape."""

    def __init__(self, info: EngineInfo, scheduler: Scheduler, slots: Capacity) -> None:
        self._info = info
        self._scheduler = scheduler
        self._slots = slots

    def collect(self) -> Iterator[Metric]:
        scheduler, slots = self._scheduler, self._slots
        blocks, totals, running = scheduler.cache.usage(), scheduler.totals, scheduler.running
        gauges = [
            ("tgi_queue_size", "Sequences waiting to run", scheduler.num_waiting),
            ("tgi_batch_current_size", "Sequences running", len(running)),
            (
                "tgi_batch_current_max_tokens",
                "Tokens that the running sequences may reach",
                sum(sequence.max_length for sequence in running),
            ),
            ("tgi_batch_max_total_tokens", "KV cache size", self._info.max_batch_total_tokens),
            ("shoal_requests_open", "Request slots in use", slots.taken),
            ("shoal_background_waiting", "Background requests with no slot", slots.num_waiting),
            ("shoal_kv_blocks", "Blocks in the KV cache", blocks.total),
            ("shoal_kv_blocks_used", "Held by running sequences", blocks.held),
            ("shoal_kv_blocks_cached", "Free, and holding a prefix", blocks.cached),
        ]
        counters = [
            ("shoal_prompt_tokens", "Prompt tokens, cached or not", totals.prompt_tokens),
            ("shoal_prefix_hit_tokens", "Prompt tokens from the cache", totals.cached_tokens),
            ("shoal_encoded_tiles", "Images or parts of one encoded", totals.encoded_tiles),
            ("shoal_preemptions", "Sequences put back for want of blocks", totals.preemptions),
            ("shoal_draft_tokens", "Draft tokens verified", totals.drafted_tokens),
            ("shoal_draft_guessed_tokens", "Those that shards proposed", totals.proposed_tokens),
            ("shoal_draft_accepted_tokens", "Draft tokens that were right", totals.accepted_tokens),
        ]
        yield from (GaugeMetricFamily(*gauge) for gauge in gauges)
        yield from (CounterMetricFamily(*counter) for counter in counters)


def _method(plan: Plan) -> str:
    return "prefill" if plan.is_prefill else "decode"


def _hundredths(limit: int) -> list[float]:
    return [limit * step / 100 for step in range(1, 101)]
