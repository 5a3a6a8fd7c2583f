"""The device that a shard computes on, its host, and the other ranks."""

from shoal_shard.config import ShardConfig
from shoal_shard.hardware.cpu import CpuDevice
from shoal_shard.hardware.cuda import CudaDevice
from shoal_shard.hardware.device import Device


def open_device(config: ShardConfig) -> Device:
    """Call this on the thread that will compute: CUDA's current device is set per thread."""
    if config.device == "cuda":
        return CudaDevice.open(config.device_index, config.cuda_memory_fraction)
    return CpuDevice()
