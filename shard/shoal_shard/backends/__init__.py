"""Back ends: the operations that models and sampling are written in, once for each machine."""

import logging
from importlib import import_module
from pkgutil import resolve_name

import torch

from shoal_shard.backends.base import Backend
from shoal_shard.config import BACKENDS, ShardConfig, StartupError
from shoal_shard.hardware.ranks import RankGroup

logger = logging.getLogger(__name__)


def choose_dtype(config: ShardConfig, stored: torch.dtype | None) -> torch.dtype:
    """--dtype, or else the checkpoint's. A GPU takes 16 bits, which its tensor cores need."""
    if config.dtype:
        named: torch.dtype = getattr(torch, config.dtype)
        return named
    if config.device == "cpu":
        return stored or torch.float32
    if stored == torch.float16 or not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return torch.bfloat16  # it has float32's range, so no model overflows


def create_backend(config: ShardConfig, group: RankGroup, dtype: torch.dtype) -> Backend:
    name = config.device if config.backend == "auto" else config.backend
    if config.quantize and name != "cpu":
        raise StartupError(f"--quantize {config.quantize} needs the cpu back end, not {name}")
    if name == "cuda" and (problem := group.any_problem(_triton_problem())):
        if config.backend == "cuda":
            raise StartupError(problem)
        logger.error("FALLING BACK to the reference back end, which is far slower: %s", problem)
        name = "reference"
    backend: Backend = resolve_name(BACKENDS[name].class_path)(config, group, dtype)
    return backend


def _triton_problem() -> str | None:
    try:
        import_module("triton")
    except ImportError as error:
        return f"the cuda back end needs Triton ({error}); install Shoal with its `cuda` extra"
    return None
