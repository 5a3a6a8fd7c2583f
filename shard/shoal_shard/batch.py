"""What a model is given for one step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Entry(NamedTuple):
    """One sequence's part of a step: `count` tokens from position `start`."""

    row: int
    start: int
    count: int  # type: ignore[assignment]


@dataclass(frozen=True, slots=True, kw_only=True)
class Batch:
    """The entries' tokens end to end. Tensors are int32, on the device."""

    entries: Sequence[Entry]
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: block * block size + offset, or -1 for padding, which is not cached
    query_starts: Tensor  # [entries + 1]: where each entry's tokens begin
    rows: Tensor  # [entries]
    block_tables: Tensor  # [all rows, most blocks]
    adapters: Mapping[str, Tensor]  # the indices of the tokens that use each LoRA adapter
