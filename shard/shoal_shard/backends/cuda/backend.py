"""Adds Triton kernels and CUDA graphs to the reference back end.

It keeps the reference's KV cache layout, and plain torch can read its weights. So it can fall back
without reloading the model. Its name says which path is in use:

- cuda: Triton kernels, and CUDA graphs for small steps.
- cuda-eager: Triton kernels alone.
- cuda-partial: plain torch in place of each kernel that failed its check, or sampling without
  graphs if those failed theirs.

All ranks fall back together, so they always make the same collective calls.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from shoal_shard.backends.base import CompiledSampling, Forward, RunSyntheticStep
from shoal_shard.backends.cuda import bidirectional
from shoal_shard.backends.cuda.comparison import Comparison, describe, difference
from shoal_shard.backends.cuda.graphs import (
    MAX_SAMPLED_ROWS,
    Graphs,
    Recorder,
    SamplingGraphs,
    choose_buckets,
)
from shoal_shard.backends.cuda.hazards import refuse_hazards
from shoal_shard.backends.cuda.kernels.rotary import rotate_and_cache
from shoal_shard.backends.cuda.operations import (
    KERNELS,
    READING_BACK,
    Operations,
    reference_operations,
)
from shoal_shard.backends.cuda.packing import (
    Dense,
    Packed,
    pack,
    pack_stack,
    packed_bytes,
    split_by_format,
)
from shoal_shard.backends.cuda.triton_cache import protect_triton_cache
from shoal_shard.backends.drafting import ChainBuffers, CompiledDrafter, Drafter
from shoal_shard.backends.reference import ReferenceBackend
from shoal_shard.backends.specs import (
    Activation,
    AdapterTable,
    AttentionMask,
    AttentionSpec,
    ConvolutionSpec,
    DeltaRuleSpec,
    ExpertsSpec,
    KVCache,
    LatentQueries,
    Matrix,
    Norm,
    Routes,
    RoutingSpec,
    StateSpaceSpec,
)
from shoal_shard.batch import Batch
from shoal_shard.config import ShardConfig
from shoal_shard.hardware.ranks import RankGroup
from shoal_shard.quantised import Scheme
from shoal_shard.weight import Weight

logger = logging.getLogger(__name__)

# The relative error allowed between a replay and the eager pass. cuBLAS and NCCL may sum in another
# order in a padded graph, and the rounding differences build up over the layers.
_REPLAY_TOLERANCE = 0.1


class CudaBackend(ReferenceBackend):
    name = "cuda"
    split_unit = 64
    keeps_quantised = True

    def __init__(self, config: ShardConfig, group: RankGroup, dtype: torch.dtype) -> None:
        super().__init__(config, group, dtype)
        protect_triton_cache()
        refuse_hazards()
        self._operations = KERNELS
        self._reference = reference_operations(ReferenceBackend(config, group, dtype))
        self._failed: set[str] = set()  # the operations that fell back to the reference
        self._graph_sizes = group.share(config.cuda_graphs)[0]  # hosts may be given different flags
        self._graphs: Graphs | None = None
        self._sampling: list[SamplingGraphs] = []
        self._sampling_failed = False
        self._recorder = Recorder()

    def compile(self, forward: Forward, largest: Batch) -> Forward:
        if self._graphs:
            self._graphs.release()
        graphs = self._graphs = Graphs(forward, replace(largest, entries=()))
        if buckets := choose_buckets(self._graph_sizes, largest.positions.shape[0]):
            error = graphs.capture(buckets, self._recorder)
            self._keep_graphs_unless(_capture_problem(error))
        return graphs

    def compile_sampling(
        self, variants: Sequence[Callable[[Tensor], Tensor]], max_rows: int
    ) -> CompiledSampling | None:
        if not (self._graphs and self._graphs.buckets):
            return None
        graphs = SamplingGraphs(variants)
        buckets = choose_buckets(self._graph_sizes, min(max_rows, MAX_SAMPLED_ROWS))
        error = graphs.capture(buckets, self._graphs.hidden, self._recorder)
        problem = self.group.any_problem(_capture_problem(error))
        if not problem:  # replays make collective calls, so every rank must have its graphs
            wrong = graphs.wrong_sizes()
            problem = self.group.any_problem(
                f"a replay of {wrong[0]} draws is wrong" if wrong else None
            )
        if problem:
            logger.error("FALLING BACK to sampling without CUDA graphs: %s", problem)
            self._sampling_failed = True
            graphs.release()
        self._sampling.append(graphs)
        return graphs

    def compile_drafter(self, drafter: Drafter, buffers: ChainBuffers) -> CompiledDrafter:
        return CompiledDrafter(self.compile_pass(drafter.logits_of, buffers.largest))

    def compile_pass(self, forward: Forward, largest: Batch) -> Forward:
        graphs = Graphs(forward, largest)
        if buckets := choose_buckets(self._graph_sizes, len(largest.positions)):
            error = graphs.capture(buckets, self._recorder)
            if problem := self.group.any_problem(describe(error) if error else None):
                logger.error("FALLING BACK to drafts without CUDA graphs: %s", problem)
                graphs.release()
        return graphs

    def check_kernels(self, run_steps: Callable[[], None]) -> None:
        comparison = Comparison(KERNELS, self._reference)
        self._operations = comparison.operations
        run_steps()
        for name in Operations._fields:
            if problem := self.group.any_problem(comparison.problems.get(name)):
                logger.error("FALLING BACK to plain torch for one operation: %s", problem)
                self._failed.add(name)
        replaced = {name: getattr(self._reference, name) for name in self._failed}
        self._operations = KERNELS._replace(**replaced)
        if self._failed & READING_BACK:
            self._graph_sizes = ()

    def check_compiled(self, run_step: RunSyntheticStep) -> bool:
        graphs, problems = self._graphs, []

        def inspect(replayed: Tensor, eager: Tensor) -> None:
            if fault := difference(replayed, eager, _REPLAY_TOLERANCE):
                problems.append(f"the replay of a {len(eager)}-token step {fault}")

        if graphs and graphs.buckets:
            graphs.inspect = inspect
            for size, smaller in pairwise([*reversed(graphs.buckets), 0]):
                run_step(max(smaller + 1, size - 1))  # one token short if possible, to test padding
            graphs.inspect = None
            self._keep_graphs_unless(problems[0] if problems else None)
        if self._failed or self._sampling_failed:
            self.name = "cuda-partial"
        elif not (graphs and graphs.buckets):
            self.name = "cuda-eager"
        return True  # without graphs, `Graphs` runs eagerly

    def _keep_graphs_unless(self, problem: str | None) -> None:
        """A collective: if any rank has a problem, all ranks drop their graphs."""
        if self._graphs and (problem := self.group.any_problem(problem)):
            logger.error("FALLING BACK to steps without CUDA graphs, which are slower: %s", problem)
            self._graphs.release()
            for graphs in self._sampling:
                graphs.release()
            self._graph_sizes = ()

    def new_cache(self, spec: AttentionSpec, blocks: int) -> KVCache:
        """Zeroed, because warm-up times steps over positions that it has not written."""
        return KVCache(*(x.zero_() for x in super().new_cache(spec, blocks) if x is not None))

    def bytes_per_code(self, scheme: Scheme) -> float:
        return packed_bytes(scheme)

    def matrix(self, weight: Tensor | Weight, bias: Tensor | None) -> Matrix:
        """Its data is a list of parts, Dense or Packed, one for each run of rows of one format."""
        weight = Weight.of(weight)
        parts = [pack(part, self.dtype, self.device) for part in split_by_format(weight)]
        return Matrix(weight.outputs, weight.inputs, parts, self._placed(bias))

    def stack(self, weights: Sequence[Weight], biases: Tensor | None) -> Matrix:
        data = pack_stack(Weight.join(weights), self.dtype, self.device)
        return Matrix(weights[0].outputs, weights[0].inputs, data, self._placed(biases))

    def embed(self, ids: Tensor, table: Matrix, first_id: int = 0, scale: float = 1.0) -> Tensor:
        (part,) = table.data
        if isinstance(part, Dense):
            return super().embed(ids, table._replace(data=part.values), first_id, scale)
        index = ids - first_id
        nearest = index.clamp(0, table.outputs - 1)
        rows = self._operations.expand(part, self.dtype, nearest)
        if part.order is not None:
            rows = rows[:, part.order.argsort()]
        return rows.masked_fill_((index != nearest)[:, None], 0) * scale

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        results, first = [], 0
        for part in matrix.data:
            bias = None if matrix.bias is None else matrix.bias[first : first + part.outputs]
            results.append(self._multiply(x, part, bias))
            first += part.outputs
        return torch.cat(results, 1) if len(results) > 1 else results[0]

    def _multiply(self, x: Tensor, part: Dense | Packed, bias: Tensor | None) -> Tensor:
        if isinstance(part, Dense):
            return part.multiply(x, bias)
        if part.order is not None:
            x = x.index_select(1, part.order)
        operations = self._operations
        return (operations.fp8_linear if part.is_fp8 else operations.packed_linear)(x, part, bias)

    def route(self, logits: Tensor, spec: RoutingSpec) -> Routes:
        return self._operations.route(self.group.agree_on(logits), spec)

    def experts(self, x: Tensor, routes: Routes, spec: ExpertsSpec) -> Tensor:
        return self._operations.experts(x, routes, spec, self.gather)

    def low_rank(self, x: Tensor, out: Tensor, table: AdapterTable, batch: Batch) -> None:
        self._operations.low_rank(x, out, table, batch)

    def convolve(self, x: Tensor, spec: ConvolutionSpec, states: Tensor, batch: Batch) -> Tensor:
        return self._operations.convolve(x, spec, states, batch)

    def delta_rule(
        self, qkv: Tensor, gates: Tensor, spec: DeltaRuleSpec, states: Tensor, batch: Batch
    ) -> Tensor:
        return self._operations.delta_rule(qkv, gates, spec, states, batch)

    def state_space(
        self, qkv: Tensor, steps: Tensor, spec: StateSpaceSpec, states: Tensor, batch: Batch
    ) -> Tensor:
        return self._operations.state_space(qkv, steps, spec, states, batch)

    def gate(self, x: Tensor, gate: Tensor, kind: Activation) -> Tensor:
        return self._operations.gate(x, gate, kind)

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        return self._operations.add_norm(x, residual, norm)

    def activate(self, x: Tensor, kind: Activation, *, gated: bool) -> Tensor:
        return self._operations.activate(x, kind, gated=gated)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch
    ) -> Tensor:
        out = self._operations.attend(q, k, v, spec, cache, batch)
        return self._with_lookahead(out, q, spec, cache, batch)

    def attend_whole(
        self, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, batch: Batch
    ) -> Tensor:
        return self._operations.attend_whole(q, k, v, spec, batch)

    def attend_cached(self, q: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch) -> Tensor:
        if spec.mask is AttentionMask.BIDIRECTIONAL:
            is_supported = bidirectional.is_supported(spec, self.dtype)
            operations = self._operations if is_supported else self._reference
            return operations.attend_band(q, spec, cache, batch)
        out = self._operations.attend_cached(q, spec, cache, batch)
        return self._with_lookahead(out, q, spec, cache, batch)

    def write_cache(
        self, k: Tensor, v: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch
    ) -> None:
        if self._failed & {"attend", "attend_latent"}:
            super().write_cache(k, v, spec, cache, batch)
        else:  # the kernel also rotates queries, for which the keys stand in
            rotate_and_cache(k, k, v, replace(spec, heads=spec.kv_heads), cache, batch)

    def attend_latent(
        self,
        q: LatentQueries,
        k: Tensor,
        v: Tensor,
        spec: AttentionSpec,
        cache: KVCache,
        batch: Batch,
    ) -> Tensor:
        return self._operations.attend_latent(q, k, v, spec, cache, batch)

    def _with_lookahead(
        self, out: Tensor, q: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch
    ) -> Tensor:
        """Computes again, in plain torch, the entries whose image tokens attend to later ones.

        A step with images is never in a graph, so it may read values back.
        """
        if spec.mask is not AttentionMask.IMAGE_SPANS or batch.reach is None:
            return out
        looks_ahead, first = (batch.reach > batch.positions).tolist(), 0
        for entry in batch.entries:
            own = slice(first, first + entry.count)
            first = own.stop
            if any(looks_ahead[own]):
                alone = replace(
                    batch,
                    entries=[entry],
                    positions=batch.positions[own],
                    rotary_rows=batch.rotary_positions[own],
                    reach=batch.reach[own],
                )
                out[own] = self._reference.attend_cached(q[own], spec, cache, alone)
        return out

    def summarise(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return self._operations.summarise(logits)

    def keep_best(self, logits: Tensor, keys: Tensor, limits: Tensor, *, by_mass: bool) -> None:
        self._operations.keep_best(logits, keys, limits, by_mass=by_mass)

    def choose(self, logits: Tensor, streams: Tensor) -> Tensor:
        return self._operations.choose(logits, streams)


def _capture_problem(error: Exception | None) -> str | None:
    return f"a capture failed with {describe(error)}" if error else None
