"""Matrix products with packed weights, and embedding look-ups that read the same packed layout."""

from typing import Any, NamedTuple

import numpy as np

from shoal_shard.backends.cpu.compiler import LANES, jit
from shoal_shard.backends.cpu.pointers import (
    Bytes,
    Floats,
    Ints,
    Longs,
    Rows,
    as_floats,
    as_ints,
    as_shorts,
    row,
    unpack,
)
from shoal_shard.backends.cpu.tiles import (
    BFLOAT16,
    DOT,
    FLOAT16,
    FLOAT32,
    GROUP,
    GROUP_WORDS,
    INT8,
    OFFSET,
    PANEL,
    STEP_UNITS,
    STREAMS,
    TALLEST,
    UNIT_BYTES,
    multiply_bfloat16,
    multiply_float16,
    multiply_float32,
    multiply_int8,
)
from shoal_shard.backends.cpu.vectors import (
    WIDTH,
    from_float16,
    largest,
    load,
    maximum,
    nearest,
    store_int8,
    store_int16,
    total,
)

# The prefetch distance when all rows fit in one tile, as in decoding. Each panel is then read only
# once, and prefetching a little ahead in each stream is faster than a whole panel ahead.
_NEAR_BYTES = 6144 // STREAMS
_store_integers = store_int8 if DOT == 4 else store_int16


class Matmul(NamedTuple):
    """out = x @ weights + bias. The fields from `format` on are those of packing.Layout."""

    x: Rows
    out: Rows
    weights: Bytes
    bias: Floats
    band: int  # rows in a task: few enough to stay in cache while the panels stream by
    format: int
    panels: int
    steps: int
    panel_stride: int
    offsets: Longs


def linear(address: int, task: int, rows: int, _sequences: int, scratch: int) -> None:
    """One task multiplies one band of rows by one panel."""
    op = unpack(Matmul, address)
    first, index = task // op.panels * op.band, task % op.panels
    height = min(op.band, rows - first)
    weights = op.weights + index * op.panel_stride
    ahead = weights + (_NEAR_BYTES if height <= TALLEST[op.format] else op.panel_stride)
    start = as_floats(scratch)
    for column in range(PANEL):
        start[column] = op.bias[index * PANEL + column] if op.bias else 0.0
    operands = (
        height,
        (row(op.x, first), op.x[1]),
        (weights, op.offsets),
        op.steps,
        (start, np.int64(0)),
        (row(op.out, first) + index * PANEL, op.out[1]),
        (ahead, op.offsets),
    )
    if op.format == BFLOAT16:
        multiply_bfloat16(*operands)
    elif op.format == FLOAT16:
        multiply_float16(*operands)
    elif op.format == FLOAT32:
        multiply_float32(*operands)
    else:
        multiply_int8(*operands)


class Quantize(NamedTuple):
    x: Rows
    out: Rows
    width: int
    band: int


def quantize(address: int, task: int, rows: int, _sequences: int, _scratch: int) -> None:
    """Quantises activations to int8, with one scale for each GROUP columns of each row."""
    op = unpack(Quantize, address)
    for index in range(task * op.band, min(rows, (task + 1) * op.band)):
        x, out = row(op.x, index), row(op.out, index)
        for first in range(0, op.width, GROUP):
            low = load(x + first, op.width - first, 0.0)
            high = load(x + first + WIDTH, op.width - first - WIDTH, 0.0)
            peak = largest(maximum(maximum(low, 0.0 - low), maximum(high, 0.0 - high)))
            scale = max(peak, np.float32(1e-30)) / np.float32(127)
            low, high = nearest(low * (1 / scale)), nearest(high * (1 / scale))
            group = out + first // GROUP * GROUP_WORDS
            _store_integers(group, low)
            _store_integers(group + WIDTH // DOT, high)
            both = total(low + high)
            group[GROUP_WORDS - 2] = scale + both * np.float32(0)  # a NaN input makes it NaN
            as_ints(group)[GROUP_WORDS - 1] = -OFFSET * np.int32(both)


class Embed(NamedTuple):
    ids: Ints
    out: Rows
    weights: Bytes
    first_id: int  # the first token id in this rank's part of the table
    tokens: int  # the number of ids in that part
    width: int
    scale: float
    format: int
    panel_stride: int
    offsets: Longs


def embed(address: int, task: int, _rows: int, _sequences: int, _scratch: int) -> None:
    op = unpack(Embed, address)
    out, index = row(op.out, task), op.ids[task] - op.first_id
    panel = op.weights + index // PANEL * op.panel_stride
    for depth in range(op.width):
        value = _weight(op, panel, index % PANEL, depth) if 0 <= index < op.tokens else 0.0
        out[depth] = np.float32(value) * np.float32(op.scale)


@jit
def _weight(op: Embed, panel: Bytes, column: int, depth: int) -> Any:
    """Reads one element of a packed panel, as a float."""
    step = (depth // GROUP if op.format == INT8 else depth) * STEP_UNITS[op.format] * UNIT_BYTES
    if op.format == BFLOAT16:
        bits = as_shorts(_byte(op, panel, step + column % LANES * 4 + column // LANES * 2))[0]
        return np.uint32(np.uint32(bits) << 16).view(np.float32)
    if op.format == FLOAT16:
        return from_float16(as_shorts(_byte(op, panel, step + column * 2))[0])
    if op.format == FLOAT32:
        return as_floats(_byte(op, panel, step + column * 4))[0]
    value = _byte(op, panel, step + (depth % GROUP // DOT * PANEL + column) * DOT + depth % DOT)[0]
    scale = as_shorts(_byte(op, panel, step + GROUP * PANEL + column * 2))[0]
    return np.int8(value - OFFSET) * from_float16(scale)


@jit
def _byte(op: Embed, panel: Bytes, index: int) -> Bytes:
    """The address of a panel's byte, given its index before the split into streams."""
    return panel + op.offsets[index // UNIT_BYTES] + index % UNIT_BYTES
