"""TGI's watermark, after "A Watermark for Large Language Models" (Kirchenbauer et al., 2023)."""

import torch
from torch import Tensor

from shoal_shard.sampling.processors.base import History, ScalarProcessor, named_parameter

_HASH_KEY = 15485863


class Watermark(ScalarProcessor):
    parameter = named_parameter("watermark")

    def apply(self, logits: Tensor, argument: Tensor, history: History) -> None:
        # Detectors rebuild the green list with torch.randperm, so it must be used here too. Its
        # seed is the previous token, read on the host, so this processor alone waits for a GPU.
        vocab_size, device = logits.shape[1], logits.device
        favoured = int(self.setup.watermark_gamma * vocab_size)
        for index, previous in enumerate(history.tokens[:, -1].tolist()):
            generator = torch.Generator(device).manual_seed(_HASH_KEY * previous)
            order = torch.randperm(vocab_size, generator=generator, device=device)
            logits[index, order[:favoured]] += self.setup.watermark_delta
