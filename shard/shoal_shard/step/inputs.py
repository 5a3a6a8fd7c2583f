"""Lays a step's entries out as a flat batch.

The buffers' addresses never change, so a recorded forward pass or a CUDA graph can read them.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from shoal_shard.batch import Batch, Entry
from shoal_shard.hardware.staging import Staging
from shoal_shard.step.rows import RowTable


class InputBuffers:
    def __init__(self, max_tokens: int, table: RowTable, staging: Staging) -> None:
        self._table = table
        self._staging = staging
        max_entries = len(table.tokens)
        # Each buffer is a pair of (host array, device tensor). A cell is a token's index in the
        # flattened table of tokens.
        self._cells = staging.reserve(max_tokens)
        self._positions = staging.reserve(max_tokens)
        self._slots = staging.reserve(max_tokens)
        self._query_starts = staging.reserve(max_entries + 1)
        self._rows = staging.reserve(max_entries)
        self._token_ids = torch.zeros_like(self._cells[1])
        self._all_tokens = table.tokens.view(-1)

    def largest(self) -> Batch:
        """A batch with no entries whose tensors span the whole buffers, for Backend.compile."""
        return self._batch([], len(self._token_ids), len(self._rows[0]))

    def stage(self, entries: Sequence[Entry]) -> Batch:
        """Writes a batch's inputs on the host. It is ready after the upload and `fetch_tokens`."""
        table, size = self._table, self._table.block_size
        rows, starts, counts = np.array(entries, np.int32).T
        ends = counts.cumsum()
        tokens = int(ends[-1])
        token_rows = rows.repeat(counts)
        positions = np.arange(tokens) + (starts + counts - ends).repeat(counts)
        blocks = table.host_block_tables[token_rows, positions // size]

        self._cells[0][:tokens] = token_rows * table.tokens.shape[1] + positions
        self._positions[0][:tokens] = positions
        self._slots[0][:tokens] = blocks * size + positions % size
        self._query_starts[0][1 : len(entries) + 1] = ends
        self._rows[0][: len(entries)] = rows
        return self._batch(entries, tokens, len(entries))

    def fetch_tokens(self, batch: Batch) -> None:
        """Fills batch.token_ids from the table on the device.

        The host cannot supply them, because the last sampled token may not have reached it yet.
        """
        cells = self._cells[1][: batch.token_ids.shape[0]]
        torch.index_select(self._all_tokens, 0, cells, out=batch.token_ids)

    def _batch(self, entries: Sequence[Entry], tokens: int, rows: int) -> Batch:
        adapters, first = defaultdict[str, list[int]](list), 0
        for entry in entries:
            if name := self._table[entry.row].adapter:
                adapters[name] += range(first, first + entry.count)
            first += entry.count
        return Batch(
            entries=entries,
            token_ids=self._token_ids[:tokens],
            positions=self._positions[1][:tokens],
            slots=self._slots[1][:tokens],
            query_starts=self._query_starts[1][: rows + 1],
            rows=self._rows[1][:rows],
            block_tables=self._table.block_tables,
            adapters={name: self._staging.put(indices) for name, indices in adapters.items()},
        )
