"""Reads a checkpoint's tensors a slice at a time, so that no rank ever holds another's part.

A tensor is only handed out once its shape and type are as expected. Nothing has a default.
"""

import hashlib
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

MODEL_FILES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
_FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
# The classes that wrap a stack of layers each put their own prefix on its tensors' names.
_WRAPPERS = re.compile(r"^((base_model|model|language_model|transformer|gpt_neox)\.)+")
_DIGEST_SAMPLES, _SAMPLE_BYTES = 1024, 1024


class Header(NamedTuple):
    path: Path
    name: str  # as the file spells it
    shape: tuple[int, ...]
    dtype: torch.dtype | str  # a name, unless it is one that Shoal computes with


def bare(name: str) -> str:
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
        self._headers = {bare(h.name): h for path in self._files for h in self._scan(path)}
        for header in self:
            if header.name.endswith("weight"):  # and not a mask or a counter
                _require_float(header)

    def __contains__(self, name: str) -> bool:
        return bare(name) in self._headers

    def __iter__(self) -> Iterator[Header]:
        return iter(self._headers.values())

    def count_elements(self) -> Counter[torch.dtype]:
        counts = Counter[torch.dtype]()
        for header in self:
            if isinstance(header.dtype, torch.dtype):
                counts[header.dtype] += math.prod(header.shape)
        return counts

    def digest(self) -> bytes:
        """Of a megabyte spread over each file: enough to tell two fine-tunes apart."""
        digest = hashlib.sha256()
        for path in self._files:
            size = path.stat().st_size
            with path.open("rb", buffering=0) as file:
                for offset in range(0, size, max(_SAMPLE_BYTES, size // _DIGEST_SAMPLES)):
                    file.seek(offset)
                    digest.update(file.read(_SAMPLE_BYTES))
        return digest.digest()

    def read(self, name: str, shape: tuple[int, ...], *parts: range) -> Tensor:
        """The given range of each leading dimension of a tensor that must have `shape`.

        It may be a view of the file: copy what is to be kept.
        """
        header = self.require(name, shape)
        index = tuple(slice(part.start, part.stop) for part in parts) or (slice(None),)
        if header.path.suffix != ".safetensors":
            return self._unpickle(header.path)[header.name][index]
        with safe_open(header.path, "pt") as file:  # opened each time, so that its pages are let go
            tensor: Tensor = file.get_slice(header.name)[index]
        return tensor

    def require(self, name: str, shape: tuple[int, ...]) -> Header:
        header = self._headers.get(bare(name))
        if header is None:
            raise self.missing(name)
        _require_float(header)
        if header.shape != shape:
            raise StartupError(
                f"{header.name} in {header.path} has shape {list(header.shape)}, "
                f"but the config implies {list(shape)}"
            )
        return header

    def missing(self, name: str) -> StartupError:
        return StartupError(f"{self.path} has no tensor {name}, which the config calls for")

    def _scan(self, path: Path) -> Iterator[Header]:
        if path.suffix != ".safetensors":
            for name, tensor in self._unpickle(path).items():
                dtype = tensor.dtype if tensor.dtype in _FLOATS.values() else str(tensor.dtype)
                yield Header(path, name, tuple(tensor.shape), dtype)
            return
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    stored = file.get_slice(name)
                    kind = stored.get_dtype()
                    yield Header(path, name, tuple(stored.get_shape()), _FLOATS.get(kind, kind))
        except SafetensorError as error:
            raise _damaged(path, error) from error
        except OSError as error:
            raise StartupError(f"cannot read {path}: {one_line(error)}") from error

    def _unpickle(self, path: Path) -> dict[str, Tensor]:
        """Keeps one file at a time. Only the format from before torch 1.6 cannot be mapped."""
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
            except Exception as error:  # a cut pickle fails in many ways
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


def _require_float(header: Header) -> None:
    if isinstance(header.dtype, str):
        raise StartupError(
            f"{header.name} in {header.path} is quantised to {header.dtype}, which Shoal cannot "
            "read: use a float16, bfloat16 or float32 checkpoint"
        )


def _damaged(path: Path, error: Exception) -> StartupError:
    return StartupError(f"{path} is damaged or cut short; fetch it again ({one_line(error)})")
