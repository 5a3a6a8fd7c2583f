"""What a shard asks of its GPU besides arithmetic, on any back end: its memory and its clock."""

from collections.abc import Callable

import torch

from shoal_shard.config import StartupError

# Of the card's memory: for fragmentation, and for what CUDA and NCCL allocate on first use.
_MARGIN = 0.03


def select(index: int) -> None:
    """Makes this GPU the calling thread's own."""
    if not torch.backends.cuda.is_built():
        raise StartupError(f"torch {torch.__version__} has no CUDA; use --device cpu")
    if index >= (count := torch.cuda.device_count()):
        raise StartupError(
            f"this shard needs GPU {index}, but {count} can be seen; "
            "check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu"
        )
    try:
        torch.cuda.set_device(index)
    except RuntimeError as error:
        raise StartupError(f"cannot use GPU {index}: {str(error).splitlines()[0]}") from error


def working_memory(step: Callable[[], object]) -> int:
    """The bytes that `step` takes from the GPU at its peak, beyond those held already."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    step()
    return torch.cuda.max_memory_reserved() - before


def free_memory(fraction: float) -> int:
    """What this process may still take within `fraction` of the GPU. Holds torch to that too."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    held = torch.cuda.memory_reserved()
    room = min(free, fraction * total - held)
    # Or torch's cache of freed memory would grow into what CUDA and NCCL allocate for themselves.
    torch.cuda.set_per_process_memory_fraction(max(0.0, (held + room) / total - _MARGIN / 3))
    return int(room - _MARGIN * total)


def mark() -> torch.cuda.Event:
    """The moment at which the GPU finishes the work queued so far."""
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def wait_for(event: torch.cuda.Event) -> None:
    """From any thread. One that has chosen no device would open a context on GPU 0."""
    torch.cuda.set_device(event.device)
    event.synchronize()


def seconds_between(start: torch.cuda.Event, end: torch.cuda.Event) -> float:
    wait_for(end)
    return float(start.elapsed_time(end)) / 1000
