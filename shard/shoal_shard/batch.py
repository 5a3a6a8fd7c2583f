"""What a model is given for one step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Entry(NamedTuple):
    """One sequence's part of a step: `count` tokens from position `start`."""

    row: int  # the sequence's row in the shard's tables of tokens and blocks
    start: int
    count: int  # type: ignore[assignment]


@dataclass(frozen=True, slots=True, kw_only=True)
class Batch:
    """The tokens of all entries, concatenated. Tensors are int32, on the device."""

    entries: Sequence[Entry]
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    # [tokens]: each token's place in the KV cache, as block * block size + offset. Padding has -1,
    # and is not cached.
    slots: Tensor
    query_starts: Tensor  # [entries + 1]: where each entry's tokens begin
    rows: Tensor  # [entries]: each entry's row of `block_tables`
    block_tables: Tensor  # [max rows, max blocks]: each sequence's KV cache blocks, in order
    adapters: Mapping[str, Tensor]  # the indices of the tokens that use each LoRA adapter
