# mypy: allow-untyped-decorators
"""The passes over whole rows of logits that sampling needs. Each row is one program.

A pass reads _LANES logits at a time. Each lane keeps its own running result, and the lanes are
reduced once, at the end of the pass.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_LANES = tl.constexpr(4096)
_WARPS = 16
_INFINITY = tl.constexpr(float("inf"))
_LARGEST = tl.constexpr(3e38)


@triton.jit
def _peak(row: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The largest logit, or infinity if any is NaN."""
    peaks = tl.full((_LANES,), -_INFINITY, tl.float32)
    for base in range(0, WIDTH, _LANES):
        tokens = base + tl.arange(0, _LANES)
        x = tl.load(row + tokens, tokens < WIDTH, -_INFINITY)
        peaks = tl.maximum(peaks, tl.where(x == x, x, _INFINITY))
    return tl.max(peaks, 0)


def summarise(logits: Tensor) -> tuple[Tensor, Tensor]:
    rows, width = logits.shape
    normalisers, means = logits.new_empty(rows), logits.new_empty(rows)
    _summarise[(rows,)](logits, logits.stride(0), normalisers, means, width, num_warps=_WARPS)
    return normalisers, means


@triton.jit
def _summarise(
    logits: tl.tensor,
    stride: tl.tensor,
    normalisers: tl.tensor,
    means: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * stride
    peak = _peak(row, WIDTH)
    masses, moments = tl.zeros((_LANES,), tl.float32), tl.zeros((_LANES,), tl.float32)
    for base in range(0, WIDTH, _LANES):
        tokens = base + tl.arange(0, _LANES)
        below = tl.load(row + tokens, tokens < WIDTH, -_INFINITY) - peak
        weights = tl.exp(below)
        masses += weights
        moments += weights * tl.maximum(below, -1e3)
    mass = tl.sum(masses, 0)
    tl.store(normalisers + index, peak + tl.log(mass))
    tl.store(means + index, peak + tl.sum(moments, 0) / mass)


def keep_best(logits: Tensor, keys: Tensor, limits: Tensor, *, by_mass: bool) -> None:
    rows, width = logits.shape
    _keep_best[(rows,)](
        logits, logits.stride(0), keys, keys.stride(0), limits, width, by_mass, num_warps=_WARPS
    )


@triton.jit
def _keep_best(
    logits: tl.tensor,
    logit_stride: tl.tensor,
    keys: tl.tensor,
    key_stride: tl.tensor,
    limits: tl.tensor,
    WIDTH: tl.constexpr,
    BY_MASS: tl.constexpr,
) -> None:
    """Bisects for the highest cut-off such that the tokens with key >= cut-off reach the limit.

    After each pass the bounds move to actual keys, so there are about log2(distinct keys) passes.
    """
    index = tl.program_id(0).to(tl.int64)
    row, key_row = logits + index * logit_stride, keys + index * key_stride
    limit = tl.load(limits + index)
    if (limit <= 0) | (limit >= (1 if BY_MASS else WIDTH)):
        return
    peak = _peak(row, WIDTH)
    everything, low, _ = _weigh(row, key_row, peak, -_LARGEST, WIDTH, BY_MASS)
    _, _, high = _weigh(row, key_row, peak, _LARGEST, WIDTH, BY_MASS)
    if BY_MASS:
        limit *= everything
    while low < high:
        middle = low * 0.5 + high * 0.5
        middle = tl.where((low < middle) & (middle <= high), middle, high)
        weight, above, below = _weigh(row, key_row, peak, middle, WIDTH, BY_MASS)
        low, high = tl.where(weight >= limit, above, low), tl.where(weight >= limit, high, below)
    for base in range(0, WIDTH, _LANES):
        tokens = base + tl.arange(0, _LANES)
        key = tl.load(key_row + tokens, tokens < WIDTH, _INFINITY)
        tl.store(row + tokens, -_INFINITY, key < low)


@triton.jit
def _weigh(
    row: tl.tensor,
    key_row: tl.tensor,
    peak: tl.tensor,
    cutoff: tl.tensor,
    WIDTH: tl.constexpr,
    BY_MASS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The total weight of tokens with key >= `cutoff`, and the nearest key on each side of it."""
    weights = tl.zeros((_LANES,), tl.float32)
    above = tl.full((_LANES,), _LARGEST, tl.float32)
    below = tl.full((_LANES,), -_LARGEST, tl.float32)
    for base in range(0, WIDTH, _LANES):
        tokens = base + tl.arange(0, _LANES)
        x = tl.load(row + tokens, tokens < WIDTH, -_INFINITY)
        key = tl.load(key_row + tokens, tokens < WIDTH, -_INFINITY)
        weight = tl.exp(x - peak) if BY_MASS else (x > -_INFINITY).to(tl.float32)
        weights += tl.where(key >= cutoff, weight, 0.0)
        above = tl.where(key >= cutoff, tl.minimum(above, key), above)
        below = tl.where(key < cutoff, tl.maximum(below, key), below)
    return tl.sum(weights, 0), tl.min(above, 0), tl.max(below, 0)


def choose(logits: Tensor, streams: Tensor) -> Tensor:
    rows, width = logits.shape
    chosen = logits.new_empty(rows, dtype=torch.int64)
    _choose[(rows,)](logits, logits.stride(0), streams, chosen, width, num_warps=_WARPS)
    return chosen


@triton.jit
def _choose(
    logits: tl.tensor,
    stride: tl.tensor,
    streams: tl.tensor,
    chosen: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, stream = logits + index * stride, streams + 3 * index
    noisy, first_key, second_key = tl.load(stream), tl.load(stream + 1), tl.load(stream + 2)
    peak = _peak(row, WIDTH)
    bests, winners = tl.full((_LANES,), -_INFINITY, tl.float32), tl.zeros((_LANES,), tl.int32)
    for base in range(0, WIDTH, _LANES):
        tokens = base + tl.arange(0, _LANES)
        scores = tl.load(row + tokens, tokens < WIDTH, -_INFINITY) - peak
        if noisy != 0:
            scores += _gumbel(tokens, first_key, second_key)
        winners = tl.where(scores > bests, tokens, winners)
        bests = tl.where(scores > bests, scores, bests)
    winner = tl.min(tl.where(bests == tl.max(bests, 0), winners, WIDTH), 0)
    tl.store(chosen + index, tl.where(tl.abs(peak) < _INFINITY, winner, -1))


@triton.jit
def _gumbel(tokens: tl.tensor, first_key: tl.tensor, second_key: tl.tensor) -> tl.tensor:
    """noise.gumbel to within 1e-5, in 32-bit arithmetic: most GPUs are slow at float64."""
    bits = tokens.to(tl.uint32) + first_key.to(tl.uint32, bitcast=True)
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
    bits = (bits ^ (bits >> 15) ^ second_key.to(tl.uint32, bitcast=True)) * 0x735A2D97
    bits = (bits ^ (bits >> 15)) * 0x21F0AAAD
    bits ^= bits >> 16
    gap = (bits.to(tl.float32) + 0.5) / 4294967296.0
    rest = ((bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) / 4294967296.0  # 1 - gap, never rounded to 0
    series = gap * (1 + gap * (1 / 2 + gap * (1 / 3 + gap * (1 / 4 + gap / 5))))
    return -tl.log(tl.where(gap < 1 / 32, series, -tl.log(rest)))
