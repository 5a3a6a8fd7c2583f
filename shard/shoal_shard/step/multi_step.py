"""Multi-step decode: further steps of a lone sequence in one call, which saves round trips."""

import math
import time
from collections.abc import Iterable

from torch import Tensor

from shoal_proto.shard_types import StepResult
from shoal_shard.backends import noise
from shoal_shard.backends.base import MultiStepDecode
from shoal_shard.sampling.draws import Draw
from shoal_shard.sampling.logprobs import top_tokens_of
from shoal_shard.sampling.sampler import Sampler


class MultiStep:
    def __init__(self, sampler: Sampler, eos_ids: Iterable[int], tokens: Tensor) -> None:
        self.decode: MultiStepDecode | None = None  # the back end's, once it is compiled
        self._sampler = sampler
        self._eos_ids = frozenset(eos_ids)
        self._tokens = tokens

    def extend(self, result: StepResult, draw: Draw, steps: int) -> None:
        """Adds up to `steps` tokens to the result for `draw`, and to the table of tokens.

        It stops after an end-of-sequence token, and before a token that cannot be chosen: the next
        step reaches that position again, and reports the error. Every rank stops at the same place.
        """
        decode, eos_ids, tokens = self.decode, self._eos_ids, self._tokens
        if not (decode and (options := self._sampler.plain_options(draw))):
            return
        if not result.token_ids or result.token_ids[0] in eos_ids:
            return
        started, first = time.perf_counter(), draw.position + 1
        streams = [noise.stream(draw.sequence.seed, first + step) for step in range(steps)]
        ids, top_n = result.token_ids, draw.sequence.top_n
        for token, logprob, *top in decode(ids[0], options, top_n, streams):
            if math.isnan(logprob):
                break
            if top_n:
                result.top_tokens[len(ids)] = top_tokens_of(*top)
            ids.append(token)
            result.logprobs.append(logprob)
            if token in eos_ids:
                break
        tokens[draw.row, first : draw.position + len(ids)] = tokens.new_tensor(ids[1:])
        result.token_counts[0] = len(ids)
        result.forward_seconds += time.perf_counter() - started
