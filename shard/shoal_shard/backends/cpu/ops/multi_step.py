"""A whole decode step of one sequence as one program: the forward pass, the logits and sampling.

Reading the weights evicts Python from the CPU's caches, so each torch operation after it costs tens
of microseconds. These steps have none. They call the kernels that the sampler would, in its order,
and so give the same bits.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from shoal_shard.backends.cpu.kernels import sampling
from shoal_shard.backends.cpu.runtime.program import KernelCall, Program
from shoal_shard.backends.cpu.runtime.recording import Recording
from shoal_shard.backends.specs import Drawn, PlainSampling
from shoal_shard.batch import Batch

_PROCESSED, _RAW = range(2)  # the rows of the copies of the logits


class RecordedMultiStep:
    """A `MultiStepDecode`, from a recording of a one-token `batch` that ends in `logits`."""

    def __init__(
        self,
        recording: Recording,
        batch: Batch,
        logits: Tensor,
        run: Callable[[Program, int, int], None],
    ) -> None:
        self._recording, self._run = recording, run
        width = logits.shape[1]
        copies, settings, sums = torch.empty(2, width), torch.empty(3), torch.empty(2, 2)
        stream, chosen = torch.empty(3, dtype=torch.int32), torch.empty(1, dtype=torch.int64)
        temperature, top_k, top_p = settings.split(1)
        top_ns = torch.zeros(2, dtype=torch.int64)
        top_ids = torch.empty(2, width, dtype=torch.int64)
        ranking = sampling.Likeliest(copies, width, top_ns, top_ids, width)
        for call in (
            KernelCall(sampling.temper, sampling.Temper(logits, width, temperature, copies), 1),
            KernelCall(sampling.keep_best, sampling.KeepBest(copies, copies, width, top_k, 0), 1),
            KernelCall(sampling.keep_best, sampling.KeepBest(copies, copies, width, top_p, 1), 1),
            KernelCall(sampling.choose, sampling.Choose(copies, width, stream, chosen), 1),
            KernelCall(sampling.summarise, sampling.Summarise(copies, width, *sums), 1, parts=2),
            KernelCall(sampling.likeliest, ranking, 1, parts=2),
        ):
            recording.append(call, 1)
        self._copies, self._settings, self._stream = (
            copies.numpy(),
            settings.numpy(),
            stream.numpy(),
        )
        self._normalisers, self._chosen = sums[0].numpy(), chosen.numpy()
        self._top_ns, self._top_ids = top_ns.numpy(), top_ids.numpy()
        self._token = batch.token_ids.numpy()
        places = batch.positions, *(batch.pages(group).slots for group in range(len(batch.groups)))
        self._places = [x.numpy() for x in (*places, batch.rotary_rows) if x is not None]

    def __call__(
        self, token: int, options: PlainSampling, top_n: int, streams: Iterable[Sequence[int]]
    ) -> Iterator[Drawn]:
        self._settings[:] = options.temperature, options.top_k, options.top_p
        row = _PROCESSED if options.processed_logprobs else _RAW
        logits, top_ids = self._copies[row], self._top_ids[row, :top_n]
        self._top_ns[:], self._top_ns[row] = 0, len(top_ids)
        for stream in streams:
            self._token[0], self._stream[:] = token, stream
            for place in self._places:
                place[0] += 1
            self._run(self._recording.program, 1, 1)
            token = int(self._chosen[0])
            if token < 0:
                return
            normaliser = self._normalisers[row]
            logprob, top_logprobs = logits[token] - normaliser, logits[top_ids] - normaliser
            yield Drawn(token, float(logprob), top_ids.copy(), top_logprobs)
