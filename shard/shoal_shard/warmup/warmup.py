"""Warm-up: checks kernels and replays, runs the largest step once, and sizes the KV cache."""

import logging

import torch

from shoal_proto import shard_pb2
from shoal_shard.arithmetic import ceil_div
from shoal_shard.config import ShardConfig, StartupError
from shoal_shard.models.base import Model
from shoal_shard.sampling.sampler import Sampler
from shoal_shard.step.runner import Runner
from shoal_shard.warmup.synthetic import SyntheticSteps

logger = logging.getLogger(__name__)

_REMEDIES = (
    "free some memory, lower --max-batch-prefill-tokens or --max-total-tokens, or use more shards"
)


def warm_up(
    model: Model, config: ShardConfig, limits: shard_pb2.WarmupRequest
) -> tuple[Runner, shard_pb2.WarmupResponse]:
    if limits.max_sequence_tokens > model.max_positions:
        raise StartupError(
            f"sequences of {limits.max_sequence_tokens} tokens exceed the model's "
            f"{model.max_positions} positions; lower --max-total-tokens"
        )
    try:
        return _warm_up(model, config, limits)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"a step of {limits.max_step_tokens} tokens from {limits.max_rows} sequences does not "
            f"fit in the GPU's memory; {_REMEDIES}"
        ) from error


def _warm_up(
    model: Model, config: ShardConfig, limits: shard_pb2.WarmupRequest
) -> tuple[Runner, shard_pb2.WarmupResponse]:
    backend = model.backend
    runner = Runner(model, Sampler(backend, config, limits.eos_token_ids), limits)
    synthetic = SyntheticSteps(runner, model, limits, list(config.lora_adapters))

    model.allocate_cache(synthetic.blocks)
    backend.prepare(model.forward, model.logits)
    backend.check_kernels(synthetic.mixed_steps)

    def compile_for_cache() -> None:
        runner.compile()
        backend.check_compiled(synthetic.step_of)

    def time_steps() -> shard_pb2.Timings:
        synthetic.largest_step()
        return synthetic.time_steps()

    # Start with a small cache, to measure what a step needs before the real cache takes the rest.
    # A back end without an eager pass would compile everything twice, so its device keeps a margin.
    timings, working = None, 0
    if backend.has_eager_pass:
        compile_for_cache()
        timings = time_steps()
        working = backend.hardware.working_memory(synthetic.worst_step)

    # Free the small cache, so that its memory counts as available for the real one.
    runner.discard_compiled()
    model.allocate_cache(1)
    blocks = _count_blocks(model, limits, working)
    model.allocate_cache(blocks)
    synthetic.blocks = min(synthetic.blocks, blocks)
    compile_for_cache()
    if timings is None:
        timings = time_steps()
    for tokens in backend.hardware.priming_step_sizes(limits.max_step_tokens):
        synthetic.step_of(tokens)
    logger.info(
        "KV cache: %d tokens, up to %s",
        blocks * backend.block_size,
        _gigabytes(blocks * model.block_bytes),
    )
    return runner, shard_pb2.WarmupResponse(
        block_size=backend.block_size,
        num_blocks=blocks,
        backend=backend.name,
        timings=timings,
    )


def _count_blocks(model: Model, limits: shard_pb2.WarmupRequest, working: int) -> int:
    """The KV cache's size in blocks, leaving `working` bytes free for a step.

    All ranks go by the one with the least room, because the router gives them the same block ids.
    """
    backend, block_bytes = model.backend, max(1, model.block_bytes)
    asked = limits.HasField("cache_tokens")
    free = backend.hardware.memory_for_cache(backend.group.host_ranks, size_is_explicit=asked)
    room = max(0, free - working)
    fitting, room, block_bytes = min(backend.group.share((room // block_bytes, room, block_bytes)))
    if not asked:
        if not fitting:
            raise StartupError(f"the model leaves {_gigabytes(room)} for the KV cache; {_REMEDIES}")
        return min(fitting, 2**31 // backend.block_size - 1)  # slots are int32
    blocks = ceil_div(limits.cache_tokens, backend.block_size)
    if blocks > fitting:
        raise StartupError(
            f"--max-batch-total-tokens {limits.cache_tokens} needs "
            f"{_gigabytes(blocks * block_bytes)} of memory, but {_gigabytes(room)} is available; "
            f"at most {fitting * backend.block_size} tokens fit"
        )
    return blocks


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB"
