"""What a shard is told at start. The launcher's settings hold the defaults and the help."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


class StartupError(Exception):
    """The shard cannot start, for a reason that one line explains."""


@dataclass(frozen=True, kw_only=True)
class ShardConfig:
    model_id: str
    model_path: Path
    model_sha: str | None  # None for a folder
    trust_remote_code: bool
    dtype: str | None  # float16, bfloat16 or float32; None keeps the checkpoint's
    quantize: str | None
    rope_scaling: str | None
    rope_factor: float | None
    lora_adapters: Mapping[str, Path]
    watermark_gamma: float
    watermark_delta: float

    device: str  # cpu or cuda
    device_index: int  # among the GPUs that this process sees
    backend: str  # auto, or a name in shoal_shard.backends
    threads: int | None  # None divides this host's cores among its ranks
    cuda_memory_fraction: float
    cuda_graphs: tuple[int, ...]

    rank: int
    world_size: int
    rendezvous: str  # for torch.distributed: file:///path, tcp://host:port or env://
    startup_timeout: float

    listen: str  # unix:/path or host:port
    shard_secret: str | None
    shard_tls_cert: Path | None
    shard_tls_key: Path | None
