"""The table of rotary angles that AttentionSpec describes."""

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from shoal_shard.models.base import Parts


def rotary_table(parts: Parts, head_size: int) -> Tensor:
    config, scale = parts.config, 1.0
    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_size, 2) / head_size)
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    angles = torch.arange(config.max_position_embeddings)[:, None] * frequencies
    return (torch.cat([angles.cos(), angles.sin()], dim=1) * scale).to(parts.backend.device)
