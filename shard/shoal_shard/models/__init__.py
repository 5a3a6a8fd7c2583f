"""The architectures, and loading one rank's part of a model."""

from typing import NamedTuple

import torch
from transformers import AutoConfig

from shoal_shard.backends import create_backend
from shoal_shard.config import ShardConfig, StartupError
from shoal_shard.group import Group
from shoal_shard.models.base import Model, Parts
from shoal_shard.models.checkpoint import Checkpoint
from shoal_shard.models.gpt2 import GPT2
from shoal_shard.models.llama import Llama

ARCHITECTURES: dict[str, type[Model]] = {"gpt2": GPT2, "llama": Llama}


class LoadedModel(NamedTuple):
    model: Model
    architecture: str
    revision: str
    dtype: torch.dtype
    description: str  # for the log


def load_model(config: ShardConfig, group: Group) -> LoadedModel:
    try:
        shape = AutoConfig.from_pretrained(config.model_path, trust_remote_code=False)
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise StartupError(f"cannot read the config of {config.model_id}: {reason}") from error
    if shape.model_type not in ARCHITECTURES:
        supported = ", ".join(ARCHITECTURES)
        raise StartupError(f"architecture {shape.model_type} is not supported; {supported} are")
    if group.size > shape.num_attention_heads:
        heads = shape.num_attention_heads
        raise StartupError(
            f"{group.size} shards exceed the model's {heads} heads; use 1 to {heads}"
        )

    checkpoint = Checkpoint(config.model_path)
    dtype = getattr(torch, config.dtype) if config.dtype else shape.dtype or torch.float32
    backend = create_backend(config, group, dtype)
    model = ARCHITECTURES[shape.model_type](Parts(shape, checkpoint, backend))
    revision = config.model_sha or checkpoint.digest()
    description = f"{shape.model_type} on the {backend.name} back end"
    return LoadedModel(model, shape.model_type, revision, dtype, description)
