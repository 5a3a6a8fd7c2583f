"""Processors that discourage tokens which have appeared before."""

import torch
from torch import Tensor

from shoal_shard.sampling.processors.base import History, ScalarProcessor, named_parameter


class RepetitionPenalty(ScalarProcessor):
    parameter = named_parameter("repetition_penalty")

    def apply(self, logits: Tensor, argument: Tensor, history: History) -> None:
        seen, factor = logits.gather(1, history.tokens), argument[:, None]
        logits.scatter_(1, history.tokens, torch.where(seen < 0, seen * factor, seen / factor))


class FrequencyPenalty(ScalarProcessor):
    parameter = named_parameter("frequency_penalty")

    def apply(self, logits: Tensor, argument: Tensor, history: History) -> None:
        logits -= history.output_counts(logits.shape[1]).mul_(argument[:, None])


class PresencePenalty(ScalarProcessor):
    parameter = named_parameter("presence_penalty")

    def apply(self, logits: Tensor, argument: Tensor, history: History) -> None:
        logits -= history.output_counts(logits.shape[1]).clamp_(max=1).mul_(argument[:, None])
