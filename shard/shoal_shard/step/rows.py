"""The sequences that a shard holds. Each keeps its row of the tables until FilterBatch."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from shoal_proto import shard_pb2
from shoal_shard.arithmetic import ceil_div
from shoal_shard.hardware.staging import Staging
from shoal_shard.sampling.draws import SequenceOptions


class RowTable:
    """Each sequence's tokens and block table, on the device.

    A change is first staged, and takes effect in `apply_writes`.
    """

    def __init__(self, rows: int, length: int, block_size: int, device: torch.device) -> None:
        self.block_size = block_size
        self._sequences: dict[int, SequenceOptions] = {}
        self.host_block_tables = np.zeros((rows, ceil_div(length, block_size)), np.int32)
        self._block_counts = [0] * rows
        self.block_tables = torch.tensor(self.host_block_tables, device=device)
        # The extra column holds the token that is sampled from the last position.
        self.tokens = torch.zeros(rows, length + 1, dtype=torch.int32, device=device)
        self._writes: list[tuple[Tensor, Tensor | slice, Tensor]] = []

    def __getitem__(self, row: int) -> SequenceOptions:
        return self._sequences[row]

    def __iter__(self) -> Iterator[int]:
        return iter(self._sequences)

    def add(self, new: shard_pb2.NewSequence, staging: Staging) -> None:
        if new.row in self._sequences:
            raise ValueError(f"row {new.row} is already in use")
        self._sequences[new.row] = SequenceOptions.from_message(new)
        self._block_counts[new.row] = 0
        self.write_tokens(new.row, 0, new.token_ids, staging)

    def remove(self, rows: Iterable[int]) -> None:
        for row in rows:
            del self._sequences[row]

    def write_tokens(self, row: int, start: int, ids: Iterable[int], staging: Staging) -> None:
        values = staging.put(list(ids))
        self._writes.append((self.tokens[row], slice(start, start + len(values)), values))

    def append_blocks(self, rows: Iterable[int], blocks: Iterable[int], staging: Staging) -> None:
        cells = []
        for row, block in zip(rows, blocks, strict=True):
            self.host_block_tables[row, self._block_counts[row]] = block
            cells.append(row * self.host_block_tables.shape[1] + self._block_counts[row])
            self._block_counts[row] += 1
        if cells:
            values = staging.put(self.host_block_tables.take(cells))
            self._writes.append((self.block_tables.view(-1), staging.put(cells), values))

    def apply_writes(self) -> None:
        """Copies the staged changes into the tables. Call it after the upload."""
        for target, index, values in self._writes:
            target[index] = values
        self._writes.clear()
