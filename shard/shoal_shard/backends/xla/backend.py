"""Runs a model as programs that XLA compiles, on all of this host's XLA devices.

There is no eager pass. `prepare` calls the model's `forward` once, and the operations below only
record themselves in a graph; see tracing.py. `compile` makes the programs from that graph; see
programs.py. Sampling is the reference back end's, on the host.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import jax
import torch
from torch import Tensor

from shoal_common.errors import StartupError
from shoal_shard.backends.base import Backend, Forward
from shoal_shard.backends.reference.sampling import ReferenceSampling
from shoal_shard.backends.specs import Activation, AttentionSpec, KVCache, Matrix, Norm
from shoal_shard.backends.xla import arrays, attention, sharding
from shoal_shard.backends.xla.device import XlaDevice
from shoal_shard.backends.xla.programs import PlacedModel, Programs
from shoal_shard.backends.xla.tracing import Tracer
from shoal_shard.batch import Batch, NotReplayable
from shoal_shard.config import ShardConfig
from shoal_shard.hardware.ranks import RankGroup
from shoal_shard.weight import Weight


class XlaBackend(ReferenceSampling, Backend):
    name = "xla"
    block_size = attention.BLOCK_SIZE

    def __init__(self, config: ShardConfig, group: RankGroup, dtype: torch.dtype) -> None:
        super().__init__(config, group, dtype)
        if config.lora_adapters or config.lora_root:
            flag = "--lora-adapters" if config.lora_adapters else "--lora-root"
            raise StartupError(
                f"the xla back end cannot run {flag}: merge the adapter into the model, "
                "or use another --backend"
            )
        if config.kv_cache_dtype:
            raise StartupError(
                f"the xla back end cannot run --kv-cache-dtype {config.kv_cache_dtype}: "
                "leave it out, or use another --backend"
            )
        assert isinstance(group.hardware, XlaDevice)
        self._mesh = group.hardware.mesh
        # On the host, torch's threads would busy-wait on the cores that XLA uses.
        torch.set_num_threads(1 if group.hardware.is_host else self.threads)
        self.programs: Programs | None = None
        self._matrices: list[Tensor] = []  # the weights that wait on the host for `prepare`
        self._model: PlacedModel | None = None
        self._blocks = 0
        self._active_tracer: Tracer | None = None
        # What `linear` does outside the forward pass, where it is the output head.
        self._head: Callable[[Tensor, Matrix], Tensor] | None = None

    def prepare(self, forward: Forward, logits: Callable[[Tensor], Tensor]) -> None:
        if self._model:
            return
        tracer = self._active_tracer = Tracer(self._mesh.size, arrays.DTYPES[self.dtype])
        try:
            hidden = tracer.whole(forward(tracer.batch()))
            head = self._find_head(logits)
        except StartupError:
            raise
        except Exception as error:  # the model's own code may raise anything on a placeholder
            reason = str(error).partition("\n")[0]
            raise StartupError(
                f"the xla back end cannot trace this model ({reason}): use another --backend"
            ) from error
        finally:
            self._active_tracer = None
        head_weights = tracer.by_outputs(head)
        with _reporting_lack_of_memory():
            spent = set(map(id, self._matrices))
            weights = arrays.place_weights(tracer.graph.weights, self._mesh, spent)
        self._model = PlacedModel(
            mesh=self._mesh,
            graph=tracer.graph,
            weights=weights,
            hidden=hidden,
            head=head_weights,
            hidden_size=head.inputs,
            vocab_size=head.outputs,
        )

    def _find_head(self, logits: Callable[[Tensor], Tensor]) -> Matrix:
        """The matrix that `logits` applies. What it then does to the result runs on the host."""
        hidden, found = torch.zeros(1, 1), []

        def record(x: Tensor, matrix: Matrix) -> Tensor:
            found.append(matrix if x is hidden and not x._version else None)
            return torch.zeros(1, matrix.outputs)

        self._active_tracer, self._head = None, record
        logits(hidden)
        if len(found) != 1 or found[0] is None:
            raise NotReplayable("its logits are not one linear layer on the hidden states")
        return found[0]

    def compile(self, forward: Forward, largest: Batch) -> Forward:
        model, dtype = self._model, arrays.DTYPES[self.dtype]
        assert model is not None, "warm-up calls `prepare` first"
        with _reporting_lack_of_memory():
            caches = arrays.new_caches(model.graph.cache_heads, self._blocks, dtype, self._mesh)
            programs = self.programs = Programs(model, caches, largest)
            programs.compile()
        self._head = lambda indices, _: programs.logits(indices)
        return programs

    @property
    def _tracer(self) -> Tracer:
        if self._active_tracer is None:
            raise NotReplayable("it calls the back end outside `forward`, apart from the head")
        return self._active_tracer

    def matrix(self, weight: Tensor | Weight, bias: Tensor | None) -> Matrix:
        """Stays on the host until `prepare` has seen how the devices are to divide it."""
        data = Weight.of(weight).dequantise(self.dtype, self.device)
        self._matrices.append(data)
        bias = None if bias is None else bias.to(self.dtype, copy=True)
        return Matrix(data.shape[0], data.shape[1], data, bias)

    def embed(self, ids: Tensor, table: Matrix, first_id: int = 0, scale: float = 1.0) -> Tensor:
        return self._tracer.embed(ids, table, first_id, scale)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._head(x, matrix) if self._head else self._tracer.linear(x, matrix)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self._tracer.add(x, y)

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        summed = x if residual is None else self.add(x, residual)
        return self._tracer.norm(summed, norm), summed

    def activate(self, x: Tensor, kind: Activation, *, gated: bool) -> Tensor:
        return self._tracer.activate(x, kind, gated=gated)

    def gate(self, x: Tensor, gate: Tensor, kind: Activation) -> Tensor:
        return self._tracer.gate(x, gate, kind)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return self._tracer.scale(x, factor)

    def block_bytes(self, spec: AttentionSpec) -> int:
        """Over all the devices, with any KV heads that are replicas or padding."""
        columns = len(sharding.head_layout(spec, self._mesh.size).kv)
        return 2 * self.block_size * columns * self.dtype.itemsize

    def new_cache(self, spec: AttentionSpec, blocks: int) -> KVCache:
        """Only notes the size, and frees the last cache. `compile` allocates the next one."""
        self._blocks = blocks
        if self.programs:
            self.programs.caches.clear()
        return KVCache(torch.empty(0), torch.empty(0))

    def cache_by_head(self, cache: KVCache) -> list[Tensor]:
        raise self._lacks("a disk cache")

    def write_cache(
        self, k: Tensor, v: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch
    ) -> None:
        self._tracer.write_cache(k, v, spec, cache)

    def attend_cached(self, q: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch) -> Tensor:
        return self._tracer.attend(q, spec, cache)

    def choose(self, logits: Tensor, streams: Tensor) -> Tensor:
        """Makes noise, which is slow in torch, only for the rows that sample."""
        peaks, tokens = logits.max(1)
        tokens[~peaks.isfinite()] = -1
        if len(noisy := streams[:, 0].nonzero()[:, 0]):
            tokens[noisy] = super().choose(logits[noisy], streams[noisy])
        return tokens


@contextmanager
def _reporting_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        reason = str(error).partition("\n")[0]
        raise StartupError(
            "out of memory on the XLA devices: use a smaller model or --dtype bfloat16, or lower "
            f"--max-batch-total-tokens or --max-batch-prefill-tokens ({reason})"
        ) from error
