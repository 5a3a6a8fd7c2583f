"""Processors that discourage tokens which have appeared before."""

import math

import torch
from torch import Tensor

from shoal_proto.shard_pb2 import Parameter
from shoal_shard.sampling.processors.base import History, ScalarProcessor


class RepetitionPenalty(ScalarProcessor):
    parameter = Parameter(
        name="repetition_penalty",
        description="Lowers, by this factor, the logit of each token in the prompt or the output.",
        neutral=1,
        exclusive_minimum=True,
        maximum=math.inf,
    )

    def apply(self, logits: Tensor, argument: Tensor, history: History) -> None:
        seen, factor = logits.gather(1, history.tokens), argument[:, None]
        logits.scatter_(1, history.tokens, torch.where(seen < 0, seen * factor, seen / factor))


class FrequencyPenalty(ScalarProcessor):
    parameter = Parameter(
        name="frequency_penalty",
        description="Is subtracted from a token's logit for each time that it was generated.",
        minimum=-2,
        maximum=2,
    )

    def apply(self, logits: Tensor, argument: Tensor, history: History) -> None:
        logits -= history.output_counts(logits.shape[1]).mul_(argument[:, None])


class PresencePenalty(ScalarProcessor):
    parameter = Parameter(
        name="presence_penalty",
        description="Is subtracted once from the logit of each token that was generated.",
        minimum=-2,
        maximum=2,
    )

    def apply(self, logits: Tensor, argument: Tensor, history: History) -> None:
        logits -= history.output_counts(logits.shape[1]).clamp_(max=1).mul_(argument[:, None])
