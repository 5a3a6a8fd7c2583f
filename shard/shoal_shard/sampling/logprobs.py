"""The logprobs and ranks of tokens."""

import numpy as np
import torch
from torch import Tensor

from shoal_proto.shard_types import TopTokens
from shoal_shard.backends.base import Backend


def logprobs_of(
    backend: Backend, logits: Tensor, tokens: Tensor, top_ids: Tensor | None = None
) -> list[Tensor]:
    """The logprob of each row's token. With `top_ids`, also those ids and their logprobs."""
    normalisers, _ = backend.summarise(logits)
    logprobs = logits.gather(1, tokens[:, None])[:, 0] - normalisers
    if top_ids is None:
        return [logprobs]
    return [logprobs, top_ids, logits.gather(1, top_ids) - normalisers[:, None]]


def ranks_of(logits: Tensor, tokens: Tensor) -> Tensor:
    """How many of each row's logits are at least its token's."""
    return (logits >= logits.gather(1, tokens[:, None])).sum(1, dtype=torch.int32).long()


def top_tokens_of(ids: np.ndarray, logprobs: np.ndarray) -> TopTokens:
    """Without those that cannot be chosen."""
    possible = np.isfinite(logprobs)
    return TopTokens(ids[possible].tolist(), logprobs[possible].tolist())
