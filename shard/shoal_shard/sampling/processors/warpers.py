"""Processors that reshape the distribution, or cut off its tail."""

import math

from torch import Tensor

from shoal_shard.sampling.processors.base import History, ScalarProcessor, named_parameter


class Temperature(ScalarProcessor):
    parameter = named_parameter("temperature")

    def apply(self, logits: Tensor, argument: Tensor, history: History) -> None:
        logits /= argument[:, None]


class TopK(ScalarProcessor):
    parameter = named_parameter("top_k")

    def apply(self, logits: Tensor, argument: Tensor, history: History) -> None:
        self.setup.backend.keep_best(logits, logits, argument, by_mass=False)


class TopP(ScalarProcessor):
    parameter = named_parameter("top_p")

    def apply(self, logits: Tensor, argument: Tensor, history: History) -> None:
        self.setup.backend.keep_best(logits, logits, argument, by_mass=True)


class MinP(ScalarProcessor):
    parameter = named_parameter("min_p")

    def apply(self, logits: Tensor, argument: Tensor, history: History) -> None:
        # In float64, because torch's float32 log may round differently by position in the batch.
        floors = logits.amax(1) + argument.double().log().float()
        logits.masked_fill_(logits < floors[:, None], -math.inf)


class TypicalP(ScalarProcessor):
    parameter = named_parameter("typical_p")

    def apply(self, logits: Tensor, argument: Tensor, history: History) -> None:
        # Typical sampling ranks tokens by |-log p - entropy|, which equals |expected logit -
        # logit|.
        _, means = self.setup.backend.summarise(logits)
        nearness = (logits - means[:, None]).abs_().neg_()
        self.setup.backend.keep_best(logits, nearness, argument, by_mass=True)
