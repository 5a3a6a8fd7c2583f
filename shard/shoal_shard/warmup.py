"""Runs the largest shapes before any request does, sizes the KV cache, and times a step."""

import logging
import time
from itertools import count

from shoal_proto import shard_pb2
from shoal_shard import machine
from shoal_shard.config import ShardConfig, StartupError
from shoal_shard.models.base import Model
from shoal_shard.runner import Runner
from shoal_shard.sampling.processors import PARAMETERS
from shoal_shard.sampling.sampler import Sampler

logger = logging.getLogger(__name__)

_TIMED_TOKENS = {"cpu": 96, "cuda": 2048}
_TIMED_CONTEXT = 2048


def warm_up(
    model: Model, config: ShardConfig, limits: shard_pb2.WarmupRequest
) -> tuple[Runner, shard_pb2.WarmupResponse]:
    if limits.max_sequence_tokens > model.max_positions:
        raise StartupError(
            f"sequences of {limits.max_sequence_tokens} tokens exceed the model's "
            f"{model.max_positions} positions; lower --max-total-tokens"
        )
    backend = model.backend
    runner = Runner(model, Sampler(backend, config, limits.eos_token_ids), limits)
    rehearsal = Rehearsal(runner, model, limits)

    # A small cache first, so that what a step needs is known before the cache takes the rest.
    model.allocate_cache(rehearsal.blocks)
    runner.compile()
    rehearsal.largest_step()
    step_seconds, token_seconds, position_seconds = rehearsal.time_steps()

    blocks = _count_blocks(model, limits)
    model.allocate_cache(blocks)
    runner.compile()
    logger.info(
        "KV cache: %d tokens, up to %s",
        blocks * backend.block_size,
        _gigabytes(blocks * model.block_bytes),
    )
    return runner, shard_pb2.WarmupResponse(
        block_size=backend.block_size,
        num_blocks=blocks,
        backend=backend.name,
        step_seconds=step_seconds,
        token_seconds=token_seconds,
        position_seconds=position_seconds,
    )


class Rehearsal:
    """Made-up steps. They depend on the limits alone, so every rank runs the same ones."""

    def __init__(self, runner: Runner, model: Model, limits: shard_pb2.WarmupRequest) -> None:
        self._runner = runner
        self._model = model
        self._limits = limits
        self._block_size = model.backend.block_size
        self._timed_context = min(_TIMED_CONTEXT, limits.max_sequence_tokens)
        tokens = max(limits.max_step_tokens, self._timed_context)
        self.blocks = -(-tokens // self._block_size) + limits.max_rows

    def largest_step(self) -> None:
        """Every row and every token of a step, and then every logits processor."""
        limits = self._limits
        rows = min(limits.max_rows, limits.max_step_tokens)
        length = min(limits.max_step_tokens // rows, limits.max_sequence_tokens)
        self.run([length] * rows)
        self.run([min(2, limits.max_step_tokens, limits.max_sequence_tokens)], everything=True)

    def time_steps(self) -> tuple[float, float, float]:
        """The costs that WarmupResponse describes."""
        context = self._timed_context
        tokens = _TIMED_TOKENS[self._model.backend.device.type]
        tokens = max(1, min(tokens, self._limits.max_step_tokens, context // 2))
        single = min(self.run([1]) for _ in range(3))
        early = min(self.run([tokens]) for _ in range(2))
        start = context - tokens if self._model.paged else 0
        late = self.run([tokens], start=start) if start else early
        return single, early / tokens, max(0.0, late - early) / (tokens * max(1, start))

    def run(self, lengths: list[int], *, start: int = 0, everything: bool = False) -> float:
        """Seconds for one step that computes `lengths[row]` tokens of each row from `start`."""
        step, sequences, blocks = shard_pb2.Step(), [], count()
        for row, length in enumerate(lengths):
            end = start + length
            ids = [(row + position) % self._model.vocab_size for position in range(end)]
            sequences.append(shard_pb2.NewSequence(row=row, token_ids=ids, prompt_length=end))
            step.MergeFrom(
                shard_pb2.Step(rows=[row], starts=[start], counts=[length], samples=[True])
            )
            for _ in range(0, end, self._block_size):
                step.block_rows.append(row)
                step.block_ids.append(next(blocks))
        if everything:
            _use_everything(sequences[0], step)
        started = time.perf_counter()
        self._runner.step(step, sequences)()
        seconds = time.perf_counter() - started
        self._runner.clear()
        return seconds


def _use_everything(sequence: shard_pb2.NewSequence, step: shard_pb2.Step) -> None:
    sequence.seed = sequence.top_n = sequence.score_from = 1
    sequence.logit_bias[0] = 1.0
    for parameter in PARAMETERS:
        lowest = parameter.minimum + (1 if parameter.integer else 0.5)
        sequence.parameters[parameter.name] = min(lowest, parameter.maximum)
    step.masks.add(entry=0, allowed=b"\xff")


def _count_blocks(model: Model, limits: shard_pb2.WarmupRequest) -> int:
    backend, block_bytes = model.backend, max(1, model.block_bytes)
    room = backend.free_memory()
    if not limits.HasField("cache_tokens"):
        if room < block_bytes:
            raise StartupError(
                f"the model leaves {_gigabytes(max(0, room))} for the KV cache; free some memory, "
                "lower --max-batch-prefill-tokens, or use more shards"
            )
        return min(room // block_bytes, 2**31 // backend.block_size - 1)  # slots are int32
    if backend.device.type == "cpu":  # asked for by name, so not held to the default's quarter
        room = machine.available_memory() // backend.group.host_ranks
    blocks = -(-limits.cache_tokens // backend.block_size)
    if blocks * block_bytes > room:
        raise StartupError(
            f"--max-batch-total-tokens {limits.cache_tokens} needs "
            f"{_gigabytes(blocks * block_bytes)} of memory, but {_gigabytes(room)} is available; "
            f"at most {room // block_bytes * backend.block_size} tokens fit"
        )
    return blocks


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB"
