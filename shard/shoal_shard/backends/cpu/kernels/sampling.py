"""The passes over a whole row of logits that sampling needs. Each row is one task."""

import math
from typing import Any, NamedTuple

import numpy as np

from shoal_shard.backends.cpu.codegen.arguments import Floats, Ints, Longs, Rows, row, unpack
from shoal_shard.backends.cpu.codegen.compiler import jit
from shoal_shard.backends.cpu.codegen.pointers import as_floats, as_ints
from shoal_shard.backends.cpu.codegen.vectors import (
    LOG2_E,
    WIDTH,
    all_less,
    exp2,
    fma,
    if_less,
    largest,
    load,
    maximum,
    minimum,
    smallest,
    splat,
    store,
    total,
)
from shoal_shard.backends.cpu.kernels.tasks import SCRATCH_FLOATS
from shoal_shard.backends.noise import mix

# For each vector of logits, scratch space holds a vector of weights and two indices.
MAX_VOCABULARY = SCRATCH_FLOATS // (WIDTH + 2) * WIDTH

_mix = jit(mix)
_MAX_NOISE = 23.0  # the noise of the smallest gap is 33 * log(2)
_RUN = 128  # the tokens that a sample passes over together, if no noise could make one the best


@jit
def max_logit(logits: Floats, width: int) -> float:
    """The largest logit. Two running maxima let the CPU overlap their comparisons."""
    even, odd = splat(-math.inf), splat(-math.inf)
    for i in range(0, width, 2 * WIDTH):
        even = maximum(even, load(logits + i, width - i, -math.inf))
        odd = maximum(odd, load(logits + i + WIDTH, width - i - WIDTH, -math.inf))
    return largest(maximum(even, odd))  # type: ignore[no-any-return]


class Summarise(NamedTuple):
    logits: Rows
    width: int
    normalisers: Floats
    means: Floats


def summarise(address: int, task: int, _rows: int, _sequences: int, _scratch: int) -> None:
    """Backend.summarise: a row's logsumexp, and its expected logit."""
    op = unpack(Summarise, address)
    logits = row(op.logits, task)
    top = max_logit(logits, op.width)
    mass, moment = splat(0.0), splat(0.0)
    for i in range(0, op.width, WIDTH):
        below = load(logits + i, op.width - i, -math.inf) - top
        weights = exp2(below * LOG2_E)
        mass, moment = mass + weights, fma(weights, maximum(below, -1e3), moment)
    op.normalisers[task] = top + math.log(np.float64(total(mass)))
    op.means[task] = top + total(moment) / total(mass)


class Temper(NamedTuple):
    logits: Rows
    width: int
    temperature: Floats
    out: Rows


def temper(address: int, _task: int, _rows: int, _sequences: int, _scratch: int) -> None:
    """Writes one row of logits twice: divided by the temperature, and then as it is."""
    op = unpack(Temper, address)
    for i in range(0, op.width, WIDTH):
        lanes = load(row(op.logits, 0) + i, op.width - i, 0.0)
        store(row(op.out, 0) + i, op.width - i, lanes / op.temperature[0])
        store(row(op.out, 1) + i, op.width - i, lanes)


class KeepBest(NamedTuple):
    logits: Rows
    keys: Rows
    width: int
    limits: Floats
    by_mass: int


def keep_best(address: int, task: int, _rows: int, _sequences: int, scratch: int) -> None:
    """Backend.keep_best: the cut-off behind top-k, top-p and typical sampling."""
    op = unpack(KeepBest, address)
    logits, keys, limit = row(op.logits, task), row(op.keys, task), op.limits[task]
    if limit <= 0 or limit >= (1 if op.by_mass else op.width):
        return
    weights, top = as_floats(scratch), max_logit(logits, op.width)
    mass, lows, highs = splat(0.0), splat(math.inf), splat(-math.inf)
    for i in range(0, op.width, WIDTH):
        lanes = load(logits + i, op.width - i, -math.inf)
        weight = exp2((lanes - top) * LOG2_E) if op.by_mass else if_less(-math.inf, lanes, 1.0, 0.0)
        store(weights + i, WIDTH, weight)
        key = load(keys + i, op.width - i, 0.0)
        mass = mass + weight
        lows = minimum(lows, if_less(0.0, weight, key, math.inf))
        highs = maximum(highs, if_less(0.0, weight, key, -math.inf))
    target = limit * total(mass) if op.by_mass else limit
    cutoff = bisect(keys, weights, op.width, smallest(lows), largest(highs), target)
    for i in range(0, op.width, WIDTH):
        left = op.width - i
        kept = if_less(load(keys + i, left, 0.0), cutoff, -math.inf, load(logits + i, left, 0.0))
        store(logits + i, left, kept)


@jit
def bisect(
    keys: Floats, weights: Floats, width: int, low: float, high: float, target: float
) -> float:
    """The highest cut-off such that the tokens with key >= cut-off weigh at least `target`.

    After each pass the bounds move to actual keys, so the search ends exactly on one. A pass reads
    only the vectors that have a key within the bounds or above them. It lists their starts after
    `weights`.
    """
    count = (width + WIDTH - 1) // WIDTH
    starts = as_ints(weights + count * WIDTH)
    survivors = starts + count
    for index in range(count):
        starts[index] = index * WIDTH
    while low < high:
        middle = np.float32(low / 2 + high / 2)
        if not low < middle <= high:
            middle = np.float32(high)
        mass, above, below, survived = splat(0.0), splat(high), splat(low), 0
        for index in range(count):
            i = starts[index]
            key = load(keys + i, width - i, -math.inf)
            mass = mass + if_less(key, middle, 0.0, load(weights + i, WIDTH, 0.0))
            above = minimum(above, if_less(key, middle, math.inf, key))
            below = maximum(below, if_less(key, middle, key, -math.inf))
            survivors[survived] = i
            survived += not all_less(key, middle)
        if total(mass) >= target:
            low = smallest(above)
            starts, survivors, count = survivors, starts, survived
        else:
            high = largest(below)
    return low


class KeepAllowed(NamedTuple):
    logits: Rows
    width: int
    masks: Ints  # [rows, words]
    words: int


def keep_allowed(address: int, task: int, _rows: int, _sequences: int, _scratch: int) -> None:
    """Backend.keep_allowed. Most words of a grammar's mask allow all their tokens, or none."""
    op = unpack(KeepAllowed, address)
    logits, mask = row(op.logits, task), op.masks + task * op.words
    for first in range(0, op.width, 32):
        word = mask[first // 32] if first // 32 < op.words else 0
        end = min(first + 32, op.width)
        if word == 0:
            for i in range(first, end, WIDTH):
                store(logits + i, end - i, splat(-math.inf))
        elif word != -1:
            for bit in range(end - first):
                logits[first + bit] = logits[first + bit] if word >> bit & 1 else -math.inf


class Likeliest(NamedTuple):
    logits: Rows
    width: int
    counts: Longs  # for each row, at most the width
    ids: Longs  # [rows, stride]
    stride: int


def likeliest(address: int, task: int, _rows: int, _sequences: int, _scratch: int) -> None:
    """Backend.likeliest. The ids are a heap with the worst at its root, until they are sorted."""
    op = unpack(Likeliest, address)
    logits, heap, count = row(op.logits, task), op.ids + task * op.stride, op.counts[task]
    if count == 0:
        return
    for token in range(count - 1, -1, -1):
        _sift_down(logits, heap, count, token, token)
    for first in range(count, op.width, WIDTH):
        if not all_less(load(logits + first, op.width - first, -math.inf), logits[heap[0]]):
            for token in range(first, min(first + WIDTH, op.width)):
                if logits[token] > logits[heap[0]]:
                    _sift_down(logits, heap, count, 0, token)
    for size in range(count - 1, 0, -1):
        token, heap[size] = heap[size], heap[0]
        _sift_down(logits, heap, size, 0, token)


@jit
def _sift_down(logits: Floats, heap: Longs, size: int, at: int, token: int) -> None:
    """Puts the token at this place in the heap, or as far below as it belongs."""
    while 2 * at + 1 < size:
        child = 2 * at + 1
        if child + 1 < size and _is_worse(logits, heap[child + 1], heap[child]):
            child += 1
        if not _is_worse(logits, heap[child], token):
            break
        heap[at] = heap[child]
        at = child
    heap[at] = token


@jit
def _is_worse(logits: Floats, token: int, other: int) -> bool:
    return bool(logits[token] < logits[other] or (logits[token] == logits[other] and token > other))


class Choose(NamedTuple):
    logits: Rows
    width: int
    streams: Ints  # [rows, 3], as noise.stream gives them
    tokens: Longs


def choose(address: int, task: int, _rows: int, _sequences: int, scratch: int) -> None:
    """Backend.choose: a Gumbel-max sample, or the first largest logit if the row is greedy."""
    op = unpack(Choose, address)
    logits, stream = row(op.logits, task), op.streams + 3 * task
    top = max_logit(logits, op.width)
    if not math.isfinite(top):
        op.tokens[task] = -1
    elif stream[0]:
        keys = np.int64(stream[1]), np.int64(stream[2])
        op.tokens[task] = _noisy_argmax(logits, op.width, top, keys, as_floats(scratch))
    else:
        token = 0
        while largest(maximum(-math.inf, load(logits + token, op.width - token, top))) < top:
            token += WIDTH
        while logits[token] != top:
            token += 1
        op.tokens[task] = token


@jit
def gumbel(token: int, keys: tuple[Any, Any]) -> float:
    return -math.log(-math.log1p(-(_mix(token, keys[0], keys[1]) + 0.5) / 2.0**32))


@jit
def _noisy_argmax(
    logits: Floats, width: int, top: float, keys: tuple[Any, Any], bounds: Floats
) -> int:
    """The argmax of the logits plus Gumbel noise.

    Exact noise costs two float64 logarithms. So a first pass computes a cheap upper bound on each
    token's score, and the exact score is computed only where that bound beats the best so far.
    """
    best, chosen = -math.inf, -1
    for first in range(0, width, _RUN):
        count, maxima = min(_RUN, width - first), splat(-math.inf)
        for i in range(first, first + count, WIDTH):
            maxima = maximum(maxima, load(logits + i, width - i, -math.inf))
        if np.float64(largest(maxima) - top) + _MAX_NOISE <= best:  # as after top-k or top-p
            continue
        _bound_scores(logits + first, first, count, top, keys, bounds)
        for i in range(0, count, WIDTH):
            if largest(maximum(-math.inf, load(bounds + i, count - i, -math.inf))) <= best:
                continue
            for token in range(first + i, first + min(count, i + WIDTH)):
                if bounds[token - first] > best:
                    score = np.float64(logits[token] - top) + gumbel(token, keys)
                    if score > best:
                        best, chosen = score, token
    return chosen


@jit
def _bound_scores(
    logits: Floats, first: int, count: int, top: float, keys: tuple[Any, Any], bounds: Floats
) -> None:
    for i in range(count):
        # The noise, -log(-log(1 - gap)), is at most -log(gap). A float's bits, read as an integer,
        # give a lower bound on its log2, and so an upper bound on the noise.
        gap = np.float32(np.int32(_mix(first + i, keys[0], keys[1]) >> 1)) + np.float32(0.25)
        log2_gap = np.float32(np.float32(gap).view(np.int32)) * np.float32(2**-23)
        ceiling = (np.float32(127 + 31.01) - log2_gap) * np.float32(math.log(2))
        bounds[i] = (logits[i] - top) + ceiling
