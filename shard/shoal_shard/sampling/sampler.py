"""Samples a batch of draws, each with its own parameters."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from shoal_shard.backends import noise
from shoal_shard.backends.base import Backend
from shoal_shard.config import ShardConfig
from shoal_shard.hardware.staging import Staging
from shoal_shard.sampling.draws import Draw
from shoal_shard.sampling.processors import PROCESSORS
from shoal_shard.sampling.processors.base import History, Setup


class Sampler:
    def __init__(self, backend: Backend, config: ShardConfig, eos_ids: Iterable[int]) -> None:
        self._backend = backend
        setup = Setup(backend, tuple(eos_ids), config.watermark_gamma, config.watermark_delta)
        self._processors = [processor(setup) for processor in PROCESSORS]

    def stage(
        self, draws: Sequence[Draw], tokens: Tensor, staging: Staging
    ) -> Callable[[Tensor], list[Tensor]]:
        """Stages the draws' arguments, and returns a function to call on the logits.

        Call that function after the upload. It overwrites the logits, writes each sampled token
        into its row of `tokens`, and returns the tokens followed by the results of `logprobs_of`.
        """
        plain = not any(
            d.sequence.parameters or d.sequence.logit_bias or d.mask is not None for d in draws
        )
        staged = [] if plain else [(p, p.stage(draws, staging)) for p in self._processors]
        active = [(processor, argument) for processor, argument in staged if argument is not None]
        history = History(draws, tokens, staging) if active else None
        keys = [key for draw in draws for key in noise.stream(draw.sequence.seed, draw.position)]
        streams = staging.put(keys).view(-1, 3)
        cells = staging.put([draw.row * tokens.shape[1] + draw.position for draw in draws])
        wanted = [index for index, draw in enumerate(draws) if draw.sequence.processed_logprobs]
        processed = staging.put(wanted) if active and 0 < len(wanted) < len(draws) else None
        top_n = max((draw.sequence.top_n for draw in draws), default=0)

        def sample(logits: Tensor) -> list[Tensor]:
            reported = logits
            if history:
                if len(wanted) < len(draws):
                    reported = logits.clone()
                for processor, argument in active:
                    processor.apply(logits, argument, history)
                if processed is not None:
                    reported[processed] = logits[processed]
            chosen = self._backend.choose(logits, streams)
            valid = chosen.clamp(min=0)
            tokens.view(-1)[cells] = valid.int()
            return [chosen, *logprobs_of(self._backend, reported, valid, top_n)]

        return sample


def logprobs_of(backend: Backend, logits: Tensor, tokens: Tensor, top_n: int) -> list[Tensor]:
    """The logprob of each row's token, and with `top_n` the likeliest ids and their logprobs."""
    normalisers, _ = backend.summarise(logits)
    logprobs = logits.gather(1, tokens[:, None])[:, 0] - normalisers
    if not top_n:
        return [logprobs]
    # topk breaks ties arbitrarily. So sort by a unique integer: the logit's bits, mapped to sort as
    # the float does, in the high half, and the token id as a tie-breaker.
    bits = logits.view(torch.int32).long()
    order = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits) << 32
    order -= torch.arange(logits.shape[1], device=logits.device)
    ids = order.topk(min(top_n, logits.shape[1])).indices
    return [logprobs, ids, logits.gather(1, ids) - normalisers[:, None]]
