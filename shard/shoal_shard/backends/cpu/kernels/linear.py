"""Products with packed weights, and embedding look-ups from the same panels."""

from typing import NamedTuple

import numpy as np

from shoal_shard.backends.cpu.compiler import LANES, jit
from shoal_shard.backends.cpu.pointers import (
    Bytes,
    Floats,
    Ints,
    Rows,
    as_bytes,
    as_floats,
    as_ints,
    as_shorts,
    row,
    unpack,
)
from shoal_shard.backends.cpu.tiles import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    GROUP,
    GROUP_WORDS,
    PANEL,
    STEP_BYTES,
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
    total,
)


class Linear(NamedTuple):
    x: Rows
    out: Rows
    weights: Bytes
    format: int
    panels: int
    steps: int
    bias: Floats
    bias_stride: int  # from one panel's to the next: 0 where all share the same zeros
    band: int  # rows in a task: few enough to stay in cache while the panels stream by


def linear(address: int, task: int, rows: int, _sequences: int, _scratch: int) -> None:
    op = unpack(Linear, address)
    first, index = task // op.panels * op.band, task % op.panels
    height = min(op.band, rows - first)
    step_bytes = STEP_BYTES[op.format]
    weights = op.weights + index * op.steps * step_bytes
    operands = (
        height,
        (row(op.x, first), op.x[1]),
        (weights, step_bytes),
        op.steps,
        (op.bias + index * op.bias_stride, np.int64(0)),
        (row(op.out, first) + index * PANEL, op.out[1]),
        weights + op.steps * step_bytes,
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
    """Rounds each group of each row to bytes, by a scale of its own."""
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
            store_int8(group, low)
            store_int8(as_bytes(group) + WIDTH, high)
            both = total(low + high)
            group[GROUP_WORDS - 2] = scale + both * np.float32(0)  # NaN stays NaN
            as_ints(group)[GROUP_WORDS - 1] = -128 * np.int32(both)


class Embed(NamedTuple):
    ids: Ints
    out: Rows
    weights: Bytes
    format: int
    steps: int
    first_id: int
    count: int
    width: int
    scale: float


def embed(address: int, task: int, _rows: int, _sequences: int, _scratch: int) -> None:
    op = unpack(Embed, address)
    out, index = row(op.out, task), op.ids[task] - op.first_id
    panel = op.weights + index // PANEL * op.steps * STEP_BYTES[op.format]
    for depth in range(op.width):
        value = _weight(panel, op.format, index % PANEL, depth) if 0 <= index < op.count else 0.0
        out[depth] = np.float32(value) * np.float32(op.scale)


@jit
def _weight(panel: Bytes, format: int, column: int, depth: int) -> float:
    value: float
    if format == BFLOAT16:
        bits = as_shorts(panel)[depth * PANEL + column % LANES * 2 + column // LANES]
        value = np.uint32(np.uint32(bits) << 16).view(np.float32)  # type: ignore[assignment]
    elif format == FLOAT16:
        value = from_float16(as_shorts(panel)[depth * PANEL + column])
    elif format == FLOAT32:
        value = as_floats(panel)[depth * PANEL + column]
    else:
        step = panel + depth // GROUP * STEP_BYTES[format]
        byte = step[(depth % GROUP // 4 * PANEL + column) * 4 + depth % 4]
        value = (np.int64(byte) - 128) * from_float16(as_shorts(step + GROUP * PANEL)[column])
    return value
