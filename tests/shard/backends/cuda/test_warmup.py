"""Warm-up's checks, its fallbacks, and the size of the cache."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch

from shoal_common.errors import StartupError
from shoal_proto.shard_types import WarmupLimits, max_draws
from shoal_shard.backends import choose_dtype, create_backend
from shoal_shard.backends.specs import Activation, ExpertsSpec, Matrix, RoutingSpec
from shoal_shard.hardware.cuda import CudaDevice
from shoal_shard.hardware.ranks import RankGroup
from shoal_shard.models.loading import load_model
from shoal_shard.step.runner import Runner
from shoal_shard.warmup.synthetic import SyntheticSteps
from shoal_shard.warmup.timings import KeptTimings
from shoal_shard.warmup.warmup import warm_up
from tests.support.cuda.devices import (
    GIGABYTE,
    PretendGpu,
    Replayer,
    assert_same,
    play,
    torch_kernels,
)
from tests.support.e2e.vision import save_case
from tests.support.shard.driver import Driver, shard_config

pytestmark = pytest.mark.slow

LIMITS = {"max_rows": 6, "max_step_tokens": 100, "max_sequence_tokens": 96, "max_draft_tokens": 2}


@pytest.fixture
def config(tiny_llama):
    """It names a GPU, so that the cuda back end is chosen. A PretendGpu stands in for it."""
    return shard_config(
        model_path=tiny_llama, device="cuda", dtype="float32", threads=1, cuda_graphs=(1, 4)
    )


def warm(config, group=None, **limits):
    model = load_model(config, group or RankGroup(hardware=PretendGpu())).model
    request = WarmupLimits(**LIMITS | {"max_logit_bias": 3} | limits)
    return model, *warm_up(model, config, request)


def serve_a_little(config, group=None, **limits):
    """The path in use, and what it then answers."""
    driver = Driver(config.model_path, backend="reference", dtype="float32", threads=1)
    expected = play(driver, 0, 5)
    _, driver.runner, response = warm(config, group, **limits)
    driver.clear()
    assert_same(play(driver, 0, 5), expected)
    return response


@pytest.mark.slow
def test_the_real_kernels_pass_their_check(config, caplog):
    driver = Driver(config.model_path, backend="cuda", dtype="float16", threads=1, length=32)
    limits = WarmupLimits(max_rows=2, max_step_tokens=11, max_sequence_tokens=10)
    backend = driver.model.backend
    backend.check_kernels(SyntheticSteps(driver.runner, driver.model, limits, []).mixed_steps)
    assert (backend.name, caplog.text) == ("cuda", "")


@pytest.mark.parametrize(("graphs", "path"), [((1, 4), "cuda"), ((), "cuda-eager")])
def test_a_sound_path_is_kept(config, use_kernels, caplog, graphs, path):
    assert serve_a_little(replace(config, cuda_graphs=graphs)).backend == path
    assert "FALLING BACK" not in caplog.text


def no_compiler(*_, **__):
    raise RuntimeError("Failed to find C compiler")


def wrong_kernels():
    right = torch_kernels()

    def forgets_the_cache(q, k, v, spec, cache, batch):
        if len(q) > len(batch.rows):
            return right.attend(q, k, v, spec, cache, batch)
        return right.attend(q, k, v, replace(spec, window=1), cache, batch)

    return {
        "add_norm": lambda x, residual, norm: right.add_norm(x, None, norm),
        "activate": no_compiler,
        "attend": forgets_the_cache,
        "summarise": lambda logits: [x * torch.nan for x in right.summarise(logits)],
        "keep_best": lambda a, b, limits, by_mass: right.keep_best(
            a, b, limits + (not by_mass), by_mass=by_mass
        ),
        "choose": lambda logits, streams: right.choose(logits, streams * 0),
    }


@pytest.mark.parametrize(
    "name", ["add_norm", "activate", "attend", "summarise", "keep_best", "choose"]
)
def test_a_wrong_kernel_falls_back_alone(config, use_kernels, monkeypatch, caplog, name):
    use_kernels(**{name: wrong_kernels()[name]})
    replays, record = [], Replayer.record
    monkeypatch.setattr(Replayer, "record", lambda *args: replays.append(1) or record(*args))
    assert serve_a_little(config).backend == "cuda-partial"
    assert bool(replays) == (name != "attend")  # whose reference no graph can hold
    (record,) = [record for record in caplog.records if record.levelname == "ERROR"]
    assert "FALLING BACK" in record.message
    assert f"the {name} kernel" in record.message


def test_the_lora_kernels_are_checked_before_any_adapter_is_loaded(
    config, use_kernels, caplog, tmp_path
):
    use_kernels(low_rank=lambda *_: None)
    *_, response = warm(replace(config, lora_root=tmp_path, max_loras=1, max_lora_rank=8))
    assert response.backend == "cuda-partial"
    assert "the low_rank kernel is off" in caplog.text


def test_a_towers_kernels_are_checked_too(config, use_kernels, caplog, tmp_path):
    def only_gated(x, kind, *, gated):
        return torch_kernels().activate(x, kind, gated=gated) * gated

    use_kernels(activate=only_gated)
    save_case("smolvlm", tmp_path)
    roomy = RankGroup(hardware=PretendGpu(GIGABYTE + 10**8))
    *_, response = warm(replace(config, model_path=tmp_path, max_images=1), roomy)
    assert response.backend == "cuda-partial"
    assert "the activate kernel is off" in caplog.text


class Spoiled(Replayer):
    """Spoils the graphs whose results have this type: hidden states are floats, draws integers."""

    def __init__(self, dtype):
        self._dtype = dtype

    def record(self, work):
        replay, result = super().record(work)
        return self.spoil(replay, result) if result.dtype == self._dtype else replay, result


class FailsToCapture(Spoiled):
    def spoil(self, replay, result):
        if len(result) == 4:
            raise RuntimeError("operation not permitted when stream is capturing")
        return replay


class ReplaysNothing(Spoiled):
    def spoil(self, replay, result):
        result.zero_()
        return (lambda: None) if len(result) == 4 else replay


class LosesOneRow(Spoiled):
    def spoil(self, replay, result):
        if len(result) < 100:
            return replay
        return lambda: (replay(), result[50].zero_())


@pytest.mark.parametrize(
    ("recorder", "dtype", "path", "reason"),
    [
        (FailsToCapture, torch.float32, "cuda-eager", "when stream is capturing"),
        (ReplaysNothing, torch.float32, "cuda-eager", "replay of a 3-token step"),
        (LosesOneRow, torch.float32, "cuda-eager", "in row 50"),
        (FailsToCapture, torch.int32, "cuda-partial", "when stream is capturing"),
        (ReplaysNothing, torch.int32, "cuda-partial", "replay of 4 draws"),
    ],
)
def test_a_bad_graph_falls_back_to_eager_steps(
    config, use_kernels, monkeypatch, caplog, recorder, dtype, path, reason
):
    monkeypatch.setattr("shoal_shard.backends.cuda.backend.Recorder", partial(recorder, dtype))
    assert serve_a_little(config, max_step_tokens=128).backend == path
    assert caplog.text.count("FALLING BACK") == 1
    assert reason in caplog.text


def test_a_shard_that_samples_without_graphs_warms_up_for_a_new_router(
    config, use_kernels, monkeypatch
):
    recorder = partial(FailsToCapture, torch.int32)
    monkeypatch.setattr("shoal_shard.backends.cuda.backend.Recorder", recorder)
    model, runner, first = warm(config)
    _, second = warm_up(model, config, replace(runner.limits, max_rows=4))
    assert first.backend == second.backend == "cuda-partial"


def test_a_fault_that_only_padding_causes_is_found(config, use_kernels, caplog):
    attend = torch_kernels().attend

    def attends_to_padding(q, k, v, spec, cache, batch):
        is_padded = bool((batch.pages(0).slots < 0).any())
        return attend(q, k, v, spec, cache, batch) + 100 * is_padded

    use_kernels(attend=attends_to_padding)
    assert serve_a_little(config).backend == "cuda-eager"
    assert "the replay of a" in caplog.text


class ThreadGroup(RankGroup):
    """Two ranks in threads. It fails unless both make the same calls, with the same shapes."""

    local = threading.local()

    def __init__(self, rank, hardware, barrier, table):
        self._barrier, self._table = barrier, table
        self.local.rank, self.local.capturing = rank, False
        super().__init__(rank, 2, hardware)

    def _exchange(self, call, value):
        self._table[self.rank] = call, value
        self._barrier.wait()
        calls, values = zip(*self._table, strict=True)
        self._barrier.wait()
        assert calls[0] == calls[1]
        return list(values)

    def share(self, value):
        return self._exchange("share", value)

    def gather(self, x, widths):
        if self.local.capturing:
            return x.new_zeros(len(x), sum(widths))
        return torch.cat(self._exchange(("gather", len(x)), x), 1)

    def sum(self, x):
        # As with NCCL, a collective that is being captured does not run.
        return x if self.local.capturing else sum(self._exchange(("sum", x.shape), x))


@pytest.mark.parametrize(
    ("fault", "path"), [("kernel", "cuda-partial"), ("capture", "cuda-eager"), ("memory", "cuda")]
)
def test_ranks_agree_when_only_one_has_trouble(config, use_kernels, monkeypatch, fault, path):
    local, activate = ThreadGroup.local, torch_kernels().activate

    class Recorder(Replayer):
        def record(self, work):
            if local.rank and fault == "capture":
                raise RuntimeError("out of luck")
            local.capturing = True
            graph = super().record(work)
            local.capturing = False
            return graph

    monkeypatch.setattr("shoal_shard.backends.cuda.backend.Recorder", Recorder)
    if fault == "kernel":
        use_kernels(activate=lambda *a, **k: (no_compiler if local.rank else activate)(*a, **k))
    gpus = [PretendGpu(), PretendGpu(GIGABYTE + 10**5) if fault == "memory" else PretendGpu()]

    join = partial(ThreadGroup, barrier=threading.Barrier(2, timeout=60), table=[None, None])
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(
            lambda rank: serve_a_little(config, join(rank, gpus[rank])), range(2)
        )
    assert first.backend == second.backend == path
    assert first.cache_groups == second.cache_groups
    assert first.cache_groups[0].size == (12 if fault == "memory" else 122)


@pytest.mark.parametrize("backend", ["cuda", "reference"])
def test_unlike_cards_send_a_token_to_the_same_experts(use_kernels, backend):
    """The two rank the experts differently, by the last bit of a logit."""
    up, down = (Matrix(*size, torch.randn(2, *size), None) for size in ((8, 4), (4, 4)))
    if backend == "cuda":
        up, down = (x._replace(data=x.data.flatten(0, 1)) for x in (up, down))
    spec = ExpertsSpec(up=up, down=down, count=2, activation=Activation.SILU)
    join = partial(ThreadGroup, barrier=threading.Barrier(2, timeout=20), table=[None, None])

    def output(rank, name):
        group = join(rank, type("Card", (PretendGpu,), {"name": name})())
        logits = torch.tensor([[1.0, 1.0]])
        logits[0, rank] += 2**-23
        ours = create_backend(shard_config(backend=backend, threads=1), group, torch.float32)
        routes = ours.route(logits, RoutingSpec(chosen=1, renormalise=True))
        return ours.experts(torch.ones(1, 4), routes, spec)

    with ThreadPoolExecutor(2) as pool:
        assert torch.equal(*pool.map(output, range(2), ["A100", "H100"]))
        assert not torch.equal(*pool.map(output, range(2), ["H100", "H100"]))  # no collective


def test_the_cache_takes_what_the_worst_step_leaves(config, use_kernels, monkeypatch):
    model = load_model(config, RankGroup(hardware=PretendGpu())).model
    held = []

    def memory_for_cache(*_, **__):
        held.append(len(model.caches[0].cache.keys))
        return GIGABYTE + 3 * sum(layer.block_bytes for layer in model.caches) + 1

    monkeypatch.setattr(model.backend.hardware, "memory_for_cache", memory_for_cache)
    # Fewer blocks than the synthetic steps had, so the steps after it must shrink to fit.
    _, response = warm_up(model, config, WarmupLimits(**LIMITS))
    assert (response.cache_groups[0].size, response.backend, held) == (3, "cuda", [1])

    with pytest.raises(StartupError, match=r"leaves 0.00 GB for the KV cache"):
        warm(config, RankGroup(hardware=PretendGpu(free=GIGABYTE)))


def test_the_worst_step_has_everything(config, use_kernels, monkeypatch):
    calls, step = [], Runner.step

    def watch(self, run):
        with monkeypatch.context() as patch:
            patch.setattr(Runner, "step", lambda *a: calls.append(a[1:]) or step(*a))
            run()
        return GIGABYTE

    monkeypatch.setattr(PretendGpu, "working_memory", watch)
    warm(config)
    ((worst, masks),) = calls
    drafted = sum(len(draft.token_ids) for draft in worst.drafts.values())
    assert sum(entry.count for entry in worst.entries) + drafted == 100
    assert (len(worst.entries), len(masks())) == (6, max_draws(6, 2) - 3)  # all but the first's
    assert worst.entries[-1].start + worst.entries[-1].count == 96
    options = [sequence.options for sequence in worst.sequences[1:]]
    assert all(x.score_from and x.top_n and x.parameters and x.logit_bias for x in options)


@pytest.mark.parametrize(("rows", "tokens", "length"), [(1, 1, 2), (9, 4, 3), (2, 70, 5)])
def test_the_smallest_limits_warm_up(config, use_kernels, rows, tokens, length):
    *_, response = warm(config, max_rows=rows, max_step_tokens=tokens, max_sequence_tokens=length)
    assert response.backend == "cuda"


def test_a_step_that_does_not_fit_is_one_line(config, use_kernels, monkeypatch):
    def exhausted(self, step):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(PretendGpu, "working_memory", exhausted)
    with pytest.raises(StartupError, match=r"100 tokens.*lower --max-batch-prefill-tokens"):
        warm(config)


@pytest.mark.parametrize(
    ("fraction", "free", "expected"), [(1.0, 79, 76), (0.5, 79, 27), (0.5, 20, 17)]
)
def test_the_memory_fraction_bounds_this_process(monkeypatch, fraction, free, expected):
    monkeypatch.setattr(CudaDevice, "_shares_host_memory", False)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free * GIGABYTE, 100 * GIGABYTE))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 20 * GIGABYTE)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", (caps := []).append)
    gpu = CudaDevice(memory_fraction=fraction)
    assert gpu.memory_for_cache(1, size_is_explicit=False) == expected * GIGABYTE
    assert caps == [pytest.approx((20 + expected + 2) / 100)]


@pytest.mark.parametrize(
    ("asked", "stored", "has_bfloat16", "expected"),
    [
        (None, torch.float32, True, torch.bfloat16),
        (None, None, True, torch.bfloat16),
        (None, torch.float16, True, torch.float16),
        (None, torch.bfloat16, False, torch.float16),
        ("float32", torch.bfloat16, True, torch.float32),
    ],
)
def test_a_gpu_takes_16_bits_unless_told(monkeypatch, asked, stored, has_bfloat16, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bfloat16)
    assert choose_dtype(shard_config(device="cuda", dtype=asked), CudaDevice(), stored) == expected


@pytest.mark.parametrize("stored", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("has_bfloat16", "wide"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_model_that_overflows_float16_never_gets_it(monkeypatch, stored, has_bfloat16, wide):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bfloat16)
    config = shard_config(device="cuda", dtype=None)
    assert choose_dtype(config, CudaDevice(), stored, overflows_float16=True) == wide


def test_a_missing_gpu_is_one_line():
    with pytest.raises(StartupError, match="use --device cpu"):
        RankGroup.join(shard_config(device="cuda", device_index=99))


def test_missing_triton_falls_back_unless_it_was_asked_for(config, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert create_backend(config, RankGroup(), torch.float32).name == "reference"
    assert "FALLING BACK" in caplog.text
    with pytest.raises(StartupError, match=r"needs Triton.*`cuda` extra"):
        create_backend(replace(config, backend="cuda"), RankGroup(), torch.float32)


def test_attention_has_a_price_though_the_host_hides_a_short_context(
    config, use_kernels, monkeypatch
):
    def seconds(self, count, start=0, **options):
        host, gpu = 8e-3, 1e-3 + 1e-9 * count * start
        return time_step(self, 1)._replace(forward=max(host, gpu))

    time_step = SyntheticSteps._time
    monkeypatch.setattr(SyntheticSteps, "_time", seconds)
    for name in ("timed_context", "timed_prefill_tokens"):
        monkeypatch.setattr(PretendGpu, name, getattr(CudaDevice, name))
    model, runner, _ = warm(config)
    limits = WarmupLimits(max_rows=6, max_step_tokens=8192, max_sequence_tokens=32768)
    timings = SyntheticSteps(runner, model, limits, []).time_steps()
    assert 0.8e-9 < timings.position_seconds < 1e-9


def test_ranks_repeat_a_timing_together_when_one_was_paused(config, use_kernels, monkeypatch):
    timed, time_step = ([], []), SyntheticSteps._time

    def paused_on_rank_1(self, count, start=0, **options):
        rank = self._model.backend.group.rank
        timed[rank].append(start)
        paused = rank == 1 and start > 0 and timed[rank].count(start) == 1
        return time_step(self, count, start, **options)._replace(forward=33 if paused else 1)

    monkeypatch.setattr(SyntheticSteps, "_time", paused_on_rank_1)
    monkeypatch.setattr(KeptTimings, "read", lambda *_: None)  # as on a first start
    join = partial(ThreadGroup, barrier=threading.Barrier(2, timeout=20), table=[None, None])
    with ThreadPoolExecutor(2) as pool:
        warmed = list(pool.map(lambda rank: warm(config, join(rank, PretendGpu())), range(2)))
    assert timed[0] == timed[1]
    assert [response.timings.position_seconds for *_, response in warmed] == [0, 0]
