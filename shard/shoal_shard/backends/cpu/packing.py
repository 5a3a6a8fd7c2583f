"""Rearranges a weight matrix into the panels that tiles.py describes.

A core reads memory about a third faster from several sequential streams than from one. So the
packed matrix is split into STREAMS regions, and each panel's cache lines are distributed
round-robin among them. Within a region, one panel's lines follow the previous panel's.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from shoal_shard.arithmetic import ceil_div, round_up
from shoal_shard.backends.base import Matrix
from shoal_shard.backends.cpu import tiles
from shoal_shard.backends.cpu.compiler import LANES
from shoal_shard.backends.cpu.memory import WeightArena
from shoal_shard.backends.cpu.tiles import (
    DOT,
    GROUP,
    OFFSET,
    PANEL,
    STEP_UNITS,
    STREAMS,
    UNIT_BYTES,
)

FORMATS = {
    torch.float32: tiles.FLOAT32,
    torch.float16: tiles.FLOAT16,
    torch.bfloat16: tiles.BFLOAT16,
    torch.uint8: tiles.INT8,
}
_LINE = 64  # bytes in a cache line
_WAY = 4096  # addresses this far apart share a cache set
# Packing goes a band of rows at a time, so that it needs little memory beside the result.
_BAND = 32 * PANEL


class Layout(NamedTuple):
    """Where the parts of a packed matrix are, in the form that the kernels take."""

    format: int
    panels: int
    steps: int  # depth steps in a panel
    panel_stride: int  # bytes from one panel to the next, within a stream
    offsets: Tensor  # the byte offset of each unit from the start of its panel


@cache
def layout(outputs: int, inputs: int, dtype: torch.dtype) -> Layout:
    format, panels = FORMATS[dtype], ceil_div(outputs, PANEL)
    steps = ceil_div(inputs, GROUP) if format == tiles.INT8 else inputs
    size = steps * STEP_UNITS[format] * UNIT_BYTES
    panel_stride = round_up(size, STREAMS * _LINE) // STREAMS
    stream_stride = _stream_stride(panels, panel_stride)
    byte = torch.arange(0, size, UNIT_BYTES)
    line = byte // _LINE
    offsets = line % STREAMS * stream_stride + line // STREAMS * _LINE + byte % _LINE
    return Layout(format, panels, steps, panel_stride, offsets)


def _stream_stride(panels: int, panel_stride: int) -> int:
    """Bytes from one stream to the next, padded so that they use different sets of the L1 cache."""
    size = panels * panel_stride
    return size + ((panel_stride | _LINE) - size) % _WAY


def pack_matrix(
    weight: Tensor, bias: Tensor | None, dtype: torch.dtype, arena: WeightArena
) -> Matrix:
    """`weight` is [outputs, inputs]; a `dtype` of uint8 quantises it."""
    outputs, inputs = weight.shape
    _, panels, _, stride, _ = layout(outputs, inputs, dtype)
    data = arena.take(STREAMS * _stream_stride(panels, stride)).view(STREAMS, -1)
    lines = data[:, : panels * stride].unflatten(1, (panels, -1, _LINE)).permute(1, 2, 0, 3)
    for first in range(0, outputs, _BAND):
        band = weight[first : first + _BAND]
        band = pad(band, (0, 0, 0, -len(band) % PANEL)).reshape(-1, PANEL, inputs)
        packed = _pack_panels(band, dtype)
        packed = pad(packed, (0, STREAMS * stride - packed.shape[1]))
        lines[first // PANEL :][: len(band)] = packed.view(len(band), -1, STREAMS, _LINE)
    if bias is not None:
        bias = pad(bias.float(), (0, -outputs % PANEL))
    return Matrix(outputs, inputs, data.view(dtype), bias)


def _pack_panels(band: Tensor, dtype: torch.dtype) -> Tensor:
    """From [panels, PANEL, inputs] to [panels, bytes]."""
    if dtype == torch.uint8:
        groups = pad(band.float(), (0, -band.shape[2] % GROUP)).unflatten(2, (-1, GROUP))
        scales = (groups.abs().amax(-1, keepdim=True) / 127).half().clamp(min=2**-24)
        values = ((groups / scales).round().clamp(-127, 127).int() + OFFSET).to(torch.uint8)
        words = values.unflatten(3, (-1, DOT)).permute(0, 2, 3, 1, 4)
        return torch.cat([_bytes(words, 2), _bytes(scales[..., 0].mT, 2)], 2).flatten(1)
    if dtype == torch.bfloat16:
        band = band.unflatten(1, (2, LANES)).transpose(1, 2).flatten(1, 2)
    return _bytes(band.to(dtype).mT, 1)


def _bytes(tensor: Tensor, kept: int) -> Tensor:
    """Keeps the first `kept` dimensions, and flattens the rest into raw bytes."""
    return tensor.flatten().view(torch.uint8).view(*tensor.shape[:kept], -1)
