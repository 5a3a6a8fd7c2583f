"""Reads a checkpoint's tensors a slice at a time, so that no rank ever holds another's part."""

import hashlib
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from shoal_shard.config import StartupError


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._tensors: dict[str, tuple[Path, tuple[int, ...]]] = {}
        files = sorted(folder.glob("model*.safetensors"))
        if not files:
            raise StartupError(f"{folder} has no safetensors weights")
        for path in files:
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118
                        self._tensors[name] = path, tuple(file.get_slice(name).get_shape())
            except (SafetensorError, OSError) as error:
                raise StartupError(f"{path} is damaged or cut short: {error}") from error

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def digest(self) -> str:
        shapes = sorted((name, shape) for name, (_, shape) in self._tensors.items())
        config = (self.folder / "config.json").read_bytes()
        return hashlib.sha256(config + repr(shapes).encode()).hexdigest()[:40]

    def read(self, name: str, shape: tuple[int, ...], *parts: range) -> Tensor:
        """The given range of each leading dimension of a tensor that must have `shape`."""
        if name not in self._tensors:
            raise StartupError(f"the checkpoint in {self.folder} has no tensor {name}")
        path, found = self._tensors[name]
        if found != shape:
            raise StartupError(f"{name} in {path} has shape {found}; the config implies {shape}")
        index = tuple(slice(part.start, part.stop) for part in parts) or (slice(None),)
        with safe_open(path, "pt") as file:  # opened each time, so that its pages are let go
            tensor: Tensor = file.get_slice(name)[index]
        return tensor
