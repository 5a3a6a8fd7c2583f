"""The device that a shard computes on, its host, and the other ranks."""

from pkgutil import resolve_name

from shoal_shard.config import BACKENDS, ShardConfig, require_usable_backend
from shoal_shard.hardware.cpu import CpuDevice
from shoal_shard.hardware.cuda import CudaDevice
from shoal_shard.hardware.device import Device


def open_device(config: ShardConfig) -> Device:
    """Call this on the thread that will compute: CUDA's current device is set per thread."""
    require_usable_backend(config.backend, config.world_size)
    if (entry := BACKENDS.get(config.backend)) and entry.own_device:
        device: Device = resolve_name(entry.own_device).open(config)
        return device
    if config.device == "cuda":
        return CudaDevice.open(config.device_index, config.cuda_memory_fraction)
    return CpuDevice()
