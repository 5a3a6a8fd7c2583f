"""The tensor-parallel group of ranks, and its collectives over torch.distributed."""

import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import pairwise
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.rendezvous import rendezvous
from torch.nn.functional import pad

from shoal_shard.arithmetic import ceil_div
from shoal_shard.config import ShardConfig, StartupError
from shoal_shard.hardware import open_device
from shoal_shard.hardware.cpu import CpuDevice
from shoal_shard.hardware.device import Device

_T = TypeVar("_T")


class CollectiveError(Exception):
    """Another rank has failed or cannot be reached."""


class RankGroup:
    """This rank's view of the group. All ranks must call the same collectives in the same order."""

    def __init__(
        self, rank: int = 0, size: int = 1, hardware: Device | None = None, timeout: float = 600.0
    ) -> None:
        self.rank = rank
        self.size = size
        self.hardware = hardware or CpuDevice()
        self.device = self.hardware.torch_device
        self.timeout = timeout
        self.waiting = False  # whether this rank is inside a collective
        # The number of ranks on this host, which share its cores and memory.
        self.host_ranks = self.share(socket.gethostname()).count(socket.gethostname())

    @classmethod
    def join(cls, config: ShardConfig) -> "RankGroup":
        """Opens this rank's device, and waits for the other ranks.

        The start-up timeout also applies to later collectives. It need not be short, because the
        router notices a lost rank by itself.
        """
        hardware = open_device(config)
        try:
            if config.world_size > 1:
                _rendezvous(config, hardware)
            return cls(config.rank, config.world_size, hardware, config.startup_timeout)
        except (RuntimeError, ValueError, CollectiveError) as error:
            raise StartupError(f"cannot join the other ranks: {_first_line(error)}") from error

    def split(self, total: int) -> list[range]:
        """Divides range(total) among the ranks, as evenly as possible."""
        edges = (ceil_div(total * rank, self.size) for rank in range(self.size + 1))
        return [range(*pair) for pair in pairwise(edges)]

    def share(self, value: _T) -> list[_T]:
        """All-gathers a Python object. It is slow, and so is for start-up only."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            with self._collective():
                dist.all_gather_object(values, value)
        return values

    def any_problem(self, mine: str | None) -> str | None:
        """A collective that gives every rank the first problem that any rank has, or None."""
        problems = enumerate(self.share(mine))
        return next((f"on rank {rank}, {problem}" for rank, problem in problems if problem), None)

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """All-gather: every rank's columns side by side. Rank r has widths[r] of them."""
        if self.size == 1:
            return x
        mine = pad(x, (0, max(widths) - x.shape[1])).contiguous()
        parts = mine.new_empty(self.size, *mine.shape)
        with self._collective():
            dist.all_gather(list(parts), mine)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def sum(self, x: Tensor) -> Tensor:
        """All-reduce: the sum of every rank's `x`. It may overwrite `x`."""
        if self.size > 1:
            x = x.contiguous()
            with self._collective():
                dist.all_reduce(x)
        return x

    @contextmanager
    def _collective(self) -> Iterator[None]:
        self.waiting = True
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise CollectiveError(_first_line(error)) from error
        finally:
            self.waiting = False


def _rendezvous(config: ShardConfig, hardware: Device) -> None:
    timeout = timedelta(seconds=config.startup_timeout)
    if config.rendezvous.startswith("file:"):  # all ranks are on this host, so use loopback
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
    meeting = rendezvous(config.rendezvous, config.rank, config.world_size, timeout=timeout)
    # torchrun keeps its store when it restarts the ranks, so each attempt needs its own keys.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(f"shoal/{attempt}", next(meeting)[0])  # type: ignore[attr-defined]
    store.set(f"rank/{config.rank}", "here")
    deadline = time.monotonic() + config.startup_timeout
    while missing := [r for r in range(config.world_size) if not store.check([f"rank/{r}"])]:
        if time.monotonic() > deadline:
            names = ", ".join(f"rank {rank}" for rank in missing)
            raise StartupError(f"{names} did not appear within {config.startup_timeout:g} s")
        time.sleep(0.02)
    dist.init_process_group(
        hardware.collectives_backend,
        store=store,
        rank=config.rank,
        world_size=config.world_size,
        timeout=timeout,
    )


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
