"""Processors that favour or forbid particular tokens."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from shoal_proto.shard_types import BAD_WORD_TOKENS
from shoal_shard.hardware.staging import Staging
from shoal_shard.sampling.draws import Draw
from shoal_shard.sampling.processors.base import (
    History,
    Processor,
    ScalarProcessor,
    Setup,
    named_parameter,
)


class LogitBias(Processor):
    """Its argument is [3, biases] int32: draw indices, token ids, and the float32 biases' bits."""

    def is_used_by(self, draw: Draw) -> bool:
        return bool(draw.sequence.logit_bias)

    def stage(self, draws: Sequence[Draw], staging: Staging) -> Tensor | None:
        biases = [
            (index, token, amount)
            for index, draw in enumerate(draws)
            for token, amount in draw.sequence.logit_bias.items()
        ]
        indices, tokens, amounts = zip(*biases, strict=True)
        bits = np.array(amounts, np.float32).view(np.int32)
        return staging.put(np.concatenate([indices, tokens, bits])).view(3, -1)

    def apply(self, logits: Tensor, argument: Tensor, history: History) -> None:
        logits[argument[0], argument[1]] += argument[2].view(torch.float32)


class SuppressedTokens(Processor):
    """Forbids the same tokens in every draw. Its argument is their ids, [tokens] int64."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.ids = torch.tensor(setup.suppressed_ids, device=setup.backend.device).long()

    def is_used_by(self, draw: Draw) -> bool:
        return bool(self.setup.suppressed_ids)

    def stage(self, draws: Sequence[Draw], staging: Staging) -> Tensor | None:
        return self.ids

    def apply(self, logits: Tensor, argument: Tensor, history: History) -> None:
        logits.index_fill_(1, argument, -math.inf)


class MinNewTokens(ScalarProcessor):
    parameter = named_parameter("min_new_tokens")

    def apply(self, logits: Tensor, argument: Tensor, history: History) -> None:
        too_short = history.lengths - history.prompt_lengths < argument
        for token in self.setup.eos_ids:
            # Not -inf, so that a grammar which allows only end-of-sequence can still finish.
            logits[:, token : token + 1].masked_fill_(too_short[:, None], -1e9)


class BadWords(Processor):
    """Its argument is [words, 1 + BAD_WORD_TOKENS]: a draw's index, then a row of `bad_words`."""

    def is_used_by(self, draw: Draw) -> bool:
        return bool(draw.sequence.bad_words)

    def stage(self, draws: Sequence[Draw], staging: Staging) -> Tensor | None:
        tables = [draw.sequence.bad_words for draw in draws]
        words = np.frombuffer(b"".join(tables), "<i4").reshape(-1, BAD_WORD_TOKENS)
        counts = [len(table) // words[0].nbytes for table in tables]
        owners = np.repeat(np.arange(len(draws), dtype=np.int32), counts)
        return staging.put(np.column_stack([owners, words]).ravel()).view(len(words), -1)

    def apply(self, logits: Tensor, argument: Tensor, history: History) -> None:
        owners, starts, lasts = argument[:, 0], argument[:, 1:-1], argument[:, -1]
        tails = history.output_tail(starts.shape[1]).index_select(0, owners)
        is_begun = ((starts == tails) | (starts < 0)).all(1)
        # A sum, since several words may end alike, and a selection would wait for a GPU.
        logits.index_put_((owners, lasts), torch.where(is_begun, -math.inf, 0.0), accumulate=True)


class GrammarMask(Processor):
    """Its argument is [draws, words]: what each draw's grammar and `allowed_tokens` both allow."""

    def is_used_by(self, draw: Draw) -> bool:
        return draw.mask is not None or bool(draw.sequence.allowed_tokens)

    def stage(self, draws: Sequence[Draw], staging: Staging) -> Tensor | None:
        masks = list(map(_mask_of, draws))
        words = np.zeros((len(masks), 1 + max(map(len, masks)) // 4), np.int32)
        for line, mask in zip(words, masks, strict=True):
            line.view(np.uint8)[: len(mask)] = np.frombuffer(mask, np.uint8)
        return staging.put(words.ravel()).view(words.shape)

    def apply(self, logits: Tensor, argument: Tensor, history: History) -> None:
        self.setup.backend.keep_allowed(logits, argument)


def _mask_of(draw: Draw) -> bytes:
    grammar, allowed = draw.mask, draw.sequence.allowed_tokens
    if not (grammar and allowed):
        return allowed if grammar is None else grammar
    size = min(len(grammar), len(allowed))
    both = np.frombuffer(grammar, np.uint8, size) & np.frombuffer(allowed, np.uint8, size)
    return both.tobytes()
