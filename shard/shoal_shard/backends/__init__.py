"""Back ends: the operations that models and sampling are written in, once for each machine."""

from pkgutil import resolve_name

import torch

from shoal_shard.backends.base import Backend
from shoal_shard.config import ShardConfig, StartupError
from shoal_shard.group import Group

# By name, so that only the one in use is imported.
BACKENDS = {
    "reference": "shoal_shard.backends.reference:ReferenceBackend",
    "cpu": "shoal_shard.backends.cpu.backend:CpuBackend",
}


def create_backend(config: ShardConfig, group: Group, dtype: torch.dtype) -> Backend:
    name = config.device if config.backend == "auto" else config.backend
    if name not in BACKENDS:
        raise StartupError(f"there is no {name} back end; choose from {', '.join(BACKENDS)}")
    if name == "cpu" and config.device != "cpu":
        raise StartupError(f"the cpu back end needs --device cpu, not {config.device}")
    if config.quantize and name != "cpu":
        raise StartupError(f"--quantize {config.quantize} needs the cpu back end, not {name}")
    backend: Backend = resolve_name(BACKENDS[name])(config, group, dtype)
    return backend
