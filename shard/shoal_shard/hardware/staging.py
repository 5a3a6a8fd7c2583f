"""One transfer a step carries all its inputs to the device, and one brings its results back."""

from collections.abc import Callable, Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from shoal_shard.hardware import cuda as gpu


class Staging:
    """Values are written on the host and read through device views, once `upload` has run.

    Sections from `reserve` keep their address for good; those from `put` last for one step. On a
    CPU the two sides are the same memory.
    """

    def __init__(self, words: int, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        self._host = torch.empty(words, dtype=torch.int32, pin_memory=on_gpu)
        self._device = torch.zeros_like(self._host, device=device) if on_gpu else self._host
        self._uploaded = torch.cuda.Event() if on_gpu else None
        self._words = self._host.numpy()
        self._reserved = self._used = 0

    def reserve(self, words: int) -> tuple[npt.NDArray[np.int32], Tensor]:
        section = self._take(words)
        self._reserved = self._used
        self._words[section] = 0
        return self._words[section], self._device[section]

    def begin(self) -> None:
        if self._uploaded:
            self._uploaded.synchronize()  # long done, unless the device is a whole step behind
        self._used = self._reserved

    def put(self, values: Sequence[int] | npt.NDArray[np.integer]) -> Tensor:
        section = self._take(len(values))
        self._words[section] = values
        return self._device[section]

    def put_floats(self, values: Sequence[float]) -> Tensor:
        return self.put(np.array(values, np.float32).view(np.int32)).view(torch.float32)

    def upload(self) -> None:
        if self._uploaded:
            self._device[: self._used].copy_(self._host[: self._used], non_blocking=True)
            self._uploaded.record()

    def _take(self, words: int) -> slice:
        start = self._used
        self._used += -(-words // 4) * 4  # sections are 16-byte aligned
        if self._used > len(self._words):
            raise ValueError(f"the step's inputs exceed the {len(self._words)} words staged")
        return slice(start, start + words)


def download(tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
    """Starts one transfer of new int64 and float32 tensors; the function returned waits for it."""
    if not tensors or tensors[0].is_cpu:
        return lambda: [tensor.numpy() for tensor in tensors]
    flat = [tensor.flatten() for tensor in tensors]
    words = torch.cat([x.view(torch.int32) if x.is_floating_point() else x.int() for x in flat])
    host, arrived = words.to("cpu", non_blocking=True), gpu.mark()  # torch pins the copy

    def wait() -> list[np.ndarray]:
        gpu.wait_for(arrived)
        parts = host.split([len(x) for x in flat])
        return [
            (part.view(torch.float32) if like.is_floating_point() else part)
            .view(like.shape)
            .numpy()
            for part, like in zip(parts, tensors, strict=True)
        ]

    return wait
