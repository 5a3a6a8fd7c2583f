"""Reads a checkpoint's tensors a slice at a time, so that no rank ever holds another's part.

Every read checks the tensor's shape and dtype. A missing tensor is an error, and is never given a
default value.
"""

import json
import math
import pickle
import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shoal_shard.config import StartupError
from shoal_shard.models.configs import one_line, read_json
from shoal_shard.models.weights.digests import Extent

MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
# Prefixes that transformers' and PEFT's wrapper classes add to tensor names. Look-ups ignore them.
_WRAPPERS = re.compile(r"^((base_model|model|language_model|transformer|gpt_neox)\.)+")


class TensorInfo(NamedTuple):
    """What a checkpoint says of a tensor, apart from its values."""

    path: Path
    name: str  # as the file spells it
    shape: tuple[int, ...]
    dtype: torch.dtype | str  # a string for a dtype that Shoal cannot compute with


def bare(name: str) -> str:
    """A tensor's name without the prefixes of wrapper classes."""
    return _WRAPPERS.sub("", name)


class Checkpoint:
    def __init__(self, folder: Path, candidates: Sequence[str] = MODEL_FILES) -> None:
        """Uses the first of `candidates` that exists; an index stands for the files it names."""
        entry = next((folder / name for name in candidates if (folder / name).exists()), None)
        if entry is None:
            raise StartupError(f"{folder} has no weights: none of {', '.join(candidates)} is there")
        self.path = entry
        self._files = _indexed_files(entry) if entry.suffix == ".json" else [entry]
        self._unpickled: dict[Path, dict[str, Tensor]] = {}
        self._tensors = {bare(x.name): x for path in self._files for x in self._scan(path)}
        for info in self:
            if info.name.endswith("weight"):  # and not a mask or a counter
                _require_float(info)

    def __contains__(self, name: str) -> bool:
        return bare(name) in self._tensors

    def __iter__(self) -> Iterator[TensorInfo]:
        return iter(self._tensors.values())

    def count_elements(self) -> Counter[torch.dtype]:
        counts = Counter[torch.dtype]()
        for info in self:
            if isinstance(info.dtype, torch.dtype):
                counts[info.dtype] += math.prod(info.shape)
        return counts

    def extents(self) -> dict[str, Extent]:
        """Where each tensor is stored, by a phrase that names it. A pickle is a single extent."""
        extents: dict[str, Extent] = {}
        for path in self._files:
            if path.suffix == ".safetensors":
                extents.update(_tensor_extents(path))
            else:
                extents[f"file {path.name}"] = Extent.whole(path)
        return extents

    def read(self, name: str, shape: tuple[int, ...], *parts: range) -> Tensor:
        """Reads a tensor that must have `shape`, sliced by `parts` in its leading dimensions.

        The result may be a view of the memory-mapped file, so copy whatever is to be kept.
        """
        info = self.require(name, shape)
        index = tuple(slice(part.start, part.stop) for part in parts) or (slice(None),)
        if info.path.suffix != ".safetensors":
            return self._unpickle(info.path)[info.name][index]
        # The file is opened for each read, so that its mapped pages are released afterwards.
        with safe_open(info.path, "pt") as file:
            tensor: Tensor = file.get_slice(info.name)[index]
        return tensor

    def require(self, name: str, shape: tuple[int, ...]) -> TensorInfo:
        info = self._tensors.get(bare(name))
        if info is None:
            raise self.missing(name)
        _require_float(info)
        if info.shape != shape:
            raise StartupError(
                f"{info.name} in {info.path} has shape {list(info.shape)}, "
                f"but the config implies {list(shape)}"
            )
        return info

    def missing(self, name: str) -> StartupError:
        return StartupError(f"{self.path} has no tensor {name}, which the config calls for")

    def _scan(self, path: Path) -> Iterator[TensorInfo]:
        if path.suffix != ".safetensors":
            for name, tensor in self._unpickle(path).items():
                dtype = tensor.dtype if tensor.dtype in _FLOATS.values() else str(tensor.dtype)
                yield TensorInfo(path, name, tuple(tensor.shape), dtype)
            return
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    stored = file.get_slice(name)
                    kind = stored.get_dtype()
                    yield TensorInfo(path, name, tuple(stored.get_shape()), _FLOATS.get(kind, kind))
        except SafetensorError as error:
            raise _damaged(path, error) from error
        except OSError as error:
            raise StartupError(f"cannot read {path}: {one_line(error)}") from error

    def _unpickle(self, path: Path) -> dict[str, Tensor]:
        """Loads a pickled checkpoint, and caches only the latest file.

        The file is memory-mapped, unless it has the non-zip format from before torch 1.6.
        """
        if path not in self._unpickled:
            self._unpickled.clear()
            try:
                state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            except pickle.UnpicklingError as error:
                raise StartupError(
                    f"{path} is damaged, or holds Python objects that could run code when loaded; "
                    "Shoal reads pickles of plain tensors only"
                ) from error
            except MemoryError:
                raise
            except Exception as error:  # a truncated pickle raises errors of many classes
                raise _damaged(path, error) from error
            if not isinstance(state, dict):
                raise StartupError(f"{path} holds a {type(state).__name__}, not tensors by name")
            self._unpickled[path] = {k: v.data for k, v in state.items() if isinstance(v, Tensor)}
        return self._unpickled[path]


def _indexed_files(index: Path) -> list[Path]:
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not names:
        raise StartupError(f"{index} has no weight_map")
    files = sorted({index.parent / str(name) for name in names.values()})
    for path in files:
        if not path.exists():
            raise StartupError(f"{path} is missing, though {index.name} lists it")
    return files


def _tensor_extents(path: Path) -> Iterator[tuple[str, Extent]]:
    """For a safetensors file that `_scan` has accepted. The library does not give out offsets."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    header.pop("__metadata__", None)
    for name, entry in header.items():
        start, stop = (data_start + offset for offset in entry["data_offsets"])
        yield f"tensor {bare(name)}", Extent(path, start, stop, f"{entry['dtype']}{entry['shape']}")


def _require_float(info: TensorInfo) -> None:
    if isinstance(info.dtype, str):
        raise StartupError(
            f"{info.name} in {info.path} is quantised to {info.dtype}, which Shoal cannot "
            "read: use a float16, bfloat16 or float32 checkpoint"
        )


def _damaged(path: Path, error: Exception) -> StartupError:
    return StartupError(f"{path} is damaged or cut short; fetch it again ({one_line(error)})")
