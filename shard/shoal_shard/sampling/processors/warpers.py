"""Processors that reshape the distribution, or cut off its tail."""

import math

from torch import Tensor

from shoal_proto.shard_pb2 import Parameter
from shoal_shard.sampling.processors.base import History, ScalarProcessor


class Temperature(ScalarProcessor):
    parameter = Parameter(
        name="temperature",
        description="Divides the logits.",
        neutral=1,
        exclusive_minimum=True,
        maximum=math.inf,
    )

    def apply(self, logits: Tensor, argument: Tensor, history: History) -> None:
        logits /= argument[:, None]


class TopK(ScalarProcessor):
    parameter = Parameter(
        name="top_k",
        description="Keeps this many of the likeliest tokens, and any that tie with the last.",
        maximum=math.inf,
        integer=True,
    )

    def apply(self, logits: Tensor, argument: Tensor, history: History) -> None:
        self.setup.backend.keep_best(logits, logits, argument, by_mass=False)


class TopP(ScalarProcessor):
    parameter = Parameter(
        name="top_p",
        description="Keeps the likeliest tokens until their probabilities add up to this.",
        neutral=1,
        exclusive_minimum=True,
        maximum=1,
    )

    def apply(self, logits: Tensor, argument: Tensor, history: History) -> None:
        self.setup.backend.keep_best(logits, logits, argument, by_mass=True)


class MinP(ScalarProcessor):
    parameter = Parameter(
        name="min_p",
        description="Keeps tokens that have at least this share of the likeliest's probability.",
        maximum=1,
    )

    def apply(self, logits: Tensor, argument: Tensor, history: History) -> None:
        # In float64: torch's float32 logarithm rounds differently in different places of a batch.
        floors = logits.amax(1) + argument.double().log().float()
        logits.masked_fill_(logits < floors[:, None], -math.inf)


class TypicalP(ScalarProcessor):
    parameter = Parameter(
        name="typical_p",
        description="Keeps the tokens whose surprise is nearest the entropy, up to this mass.",
        neutral=1,
        exclusive_minimum=True,
        maximum=1,
    )

    def apply(self, logits: Tensor, argument: Tensor, history: History) -> None:
        # Surprise minus entropy is the mean logit minus the token's own.
        _, means = self.setup.backend.summarise(logits)
        nearness = (logits - means[:, None]).abs_().neg_()
        self.setup.backend.keep_best(logits, nearness, argument, by_mass=True)
