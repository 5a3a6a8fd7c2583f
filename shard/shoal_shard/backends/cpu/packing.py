"""Rearranges a weight matrix into the panels that tiles.py describes."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from shoal_shard.backends.base import Matrix
from shoal_shard.backends.cpu import tiles
from shoal_shard.backends.cpu.compiler import LANES
from shoal_shard.backends.cpu.memory import WeightArena, round_up
from shoal_shard.backends.cpu.tiles import GROUP, PANEL, STEP_BYTES

FORMATS = {
    torch.float32: tiles.FLOAT32,
    torch.float16: tiles.FLOAT16,
    torch.bfloat16: tiles.BFLOAT16,
    torch.uint8: tiles.INT8,
}
# Packing goes a band of rows at a time, so that it needs little memory beside the result.
_BAND = 32 * PANEL


def pack_matrix(
    weight: Tensor, bias: Tensor | None, dtype: torch.dtype, arena: WeightArena
) -> Matrix:
    """`weight` is [outputs, inputs]; a `dtype` of uint8 quantises it."""
    outputs, inputs = weight.shape
    panels = -(-outputs // PANEL)
    steps = -(-inputs // GROUP) if dtype == torch.uint8 else inputs
    step_bytes = STEP_BYTES[FORMATS[dtype]]
    data = arena.take(panels * steps * step_bytes).view(panels, steps, step_bytes).view(dtype)
    for first in range(0, outputs, _BAND):
        band = weight[first : first + _BAND]
        band = pad(band, (0, 0, 0, -len(band) % PANEL)).reshape(-1, PANEL, inputs)
        _fill(data[first // PANEL :][: len(band)], band)
    start = torch.zeros(round_up(outputs, PANEL) if bias is not None else PANEL)
    if bias is not None:
        start[:outputs] = bias
    return Matrix(outputs, inputs, data, start)


def _fill(panels: Tensor, band: Tensor) -> None:
    """From [panels, PANEL, inputs] to [panels, steps, one step]."""
    if panels.dtype == torch.bfloat16:
        pairs = band.unflatten(1, (2, LANES)).permute(0, 3, 2, 1)
        panels.unflatten(2, (LANES, 2)).copy_(pairs)
    elif panels.dtype == torch.uint8:
        groups = pad(band.float(), (0, -band.shape[2] % GROUP)).unflatten(2, (-1, GROUP))
        scales = (groups.abs().amax(-1, keepdim=True) / 127).half().clamp(min=2**-24)
        values = ((groups / scales).round().clamp(-127, 127) + 128).to(torch.uint8)
        words = values.unflatten(3, (-1, 4)).permute(0, 2, 3, 1, 4)
        panels[:, :, : GROUP * PANEL] = words.flatten(2)
        panels[:, :, GROUP * PANEL :] = (
            scales[..., 0].mT.flatten().view(torch.uint8).view(len(band), -1, 2 * PANEL)
        )
    else:
        panels.copy_(band.mT)
