"""The operations on logits, in plain torch. None of them reads a value back from the device."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from shoal_shard.backends import noise

_RUN = 128  # the tokens that `likeliest` passes over together if none of them is good enough


class ReferenceSampling:
    def summarise(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return logits.logsumexp(1), (logits.softmax(1) * logits.nan_to_num(neginf=0.0)).sum(1)

    def keep_best(self, logits: Tensor, keys: Tensor, limits: Tensor, *, by_mass: bool) -> None:
        weights = logits.softmax(1) if by_mass else (logits > -math.inf).float()
        # Map the float keys to integers that sort the same way. Then find the cut-off by binary
        # search, one bit at a time from the highest.
        bits = (keys + 0.0).view(torch.int32).long()
        ranks = torch.where(bits < 0, ~bits, bits + 2**31)
        cutoff = torch.zeros_like(ranks[:, :1])
        for bit in reversed(range(32)):
            reached = (weights * (ranks >= cutoff + 2**bit)).sum(1) >= limits
            cutoff += reached[:, None] * 2**bit
        active = (limits > 0) & (limits < (1 if by_mass else logits.shape[1]))
        logits.masked_fill_((ranks < cutoff) & active[:, None], -math.inf)

    def choose(self, logits: Tensor, streams: Tensor) -> Tensor:
        peaks = logits.amax(1, keepdim=True)
        scores = (logits - peaks) + noise.gumbel(streams, logits.shape[1])
        return torch.where(peaks[:, 0].isfinite(), scores.argmax(1), -1)

    def keep_allowed(self, logits: Tensor, masks: Tensor) -> None:
        shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
        allowed = ((masks[:, :, None] >> shifts) & 1).flatten(1)
        allowed = functional.pad(allowed, (0, logits.shape[1] - allowed.shape[1]))
        logits.masked_fill_(allowed == 0, -math.inf)

    def likeliest(self, logits: Tensor, count: int) -> Tensor:
        """The best `count` tokens all lie in the best `count` runs, so only those are ranked."""
        width, device = logits.shape[1], logits.device
        whole_runs = width // _RUN
        maxima = logits[:, : whole_runs * _RUN].unflatten(1, (whole_runs, _RUN)).amax(2)
        if width % _RUN:
            maxima = torch.cat([maxima, logits[:, whole_runs * _RUN :].amax(1, keepdim=True)], 1)
        keys = _sort_keys(maxima, torch.arange(maxima.shape[1], device=device))
        runs = keys.topk(min(count, maxima.shape[1])).indices

        ids = (runs[:, :, None] * _RUN + torch.arange(_RUN, device=device)).flatten(1)
        keys = _sort_keys(logits.gather(1, ids.clamp(max=width - 1)), ids)
        keys.masked_fill_(ids >= width, torch.iinfo(torch.int64).min)
        return ids.gather(1, keys.topk(min(count, width)).indices)


def _sort_keys(values: Tensor, ids: Tensor) -> Tensor:
    """Unique integers for topk, which breaks ties arbitrarily.

    The high half is the value's bits, mapped to sort as the float does. The id breaks ties.
    """
    bits = (values + 0.0).view(torch.int32)  # adding 0 turns -0 into 0
    return ((bits ^ ((bits >> 31) & 0x7FFFFFFF)).long() << 32) - ids
