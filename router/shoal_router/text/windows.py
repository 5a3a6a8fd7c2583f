"""Tokenises a long text a window at a time. Whole, it would take 200 times its size in memory.

Invariant: the pieces, joined, are the tokens of the whole text.

Tokens near a window's edge may differ from the whole text's, so windows overlap. Two are joined
only where they agree on a run of tokens, far from both edges:

    window 1   [--------------------------agree----]
    window 2                         [----agree--------------------------]
                                          ^ cut

The cut is at the start of a word (a pre-token), since a tokenizer encodes each word by itself. BPE
may also be cut inside a word: a run of tokens is its encoding exactly if each adjacent pair is.
Where there is no such place, the first window grows until there is one or it reaches the end.
"""

from bisect import bisect_left
from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

import tokenizers

WINDOW_CHARACTERS = 16_384
_MARGIN_CHARACTERS = 512  # at least this far from a window's edge, tokens are taken to be final
_AGREEING_TOKENS = 4
# A tokenizer that adds a space before its text shifts every merge in a run such as "aaaa". One of
# these earlier starts for the next window usually brings the merges back into line.
_SHIFTS = range(16)


class Piece(NamedTuple):
    ids: list[int]
    offsets: list[tuple[int, int]]  # each token's start and stop, in characters from `origin`
    origin: int = 0


class _Window:
    """Its methods take and give positions in the whole text."""

    def __init__(self, backend: tokenizers.Tokenizer, text: str, start: int, length: int) -> None:
        self.start, self.stop = start, start + length
        # Only the batch methods release the GIL.
        [self._encoding] = backend.encode_batch([text[start : self.stop]], add_special_tokens=False)
        self._ids, self._offsets = self._encoding.ids, self._encoding.offsets

    def first_at(self, position: int) -> int:
        """The index of the first token that starts at this position or after it."""
        return bisect_left(self._offsets, position - self.start, key=itemgetter(0))

    def position(self, index: int) -> int:
        return self.start + int(self._offsets[index][0])

    def starts_word(self, index: int) -> bool:
        return bool(self._encoding.token_to_word(index) != self._encoding.token_to_word(index - 1))

    def piece(self, first: int, end: int | None = None) -> Piece:
        return Piece(self._ids[first:end], self._offsets[first:end], self.start)

    def around(self, cut: int) -> list[tuple[int, int, int]]:
        """The tokens that two windows must agree on, each as its id, start and stop."""
        ids, offsets, origin = self.piece(cut - 1, cut + _AGREEING_TOKENS)
        return [(id_, origin + a, origin + b) for id_, (a, b) in zip(ids, offsets, strict=True)]


def encode_in_windows(backend: tokenizers.Tokenizer, text: str) -> Iterator[Piece]:
    """Without special tokens around it. Each `next` does about one window's work."""
    window, first = _Window(backend, text, 0, WINDOW_CHARACTERS), 0
    while window.stop < len(text):
        if joint := _join_next(backend, text, window):
            end, following, resume = joint
            yield window.piece(first, end)
            window, first = following, resume
        else:
            window = _Window(backend, text, window.start, 2 * (window.stop - window.start))
    yield window.piece(first)


def _join_next(
    backend: tokenizers.Tokenizer, text: str, window: _Window
) -> tuple[int, _Window, int] | None:
    """The cut's index in this window, the next window, and the cut's index in that one."""
    inside_words = isinstance(backend.model, tokenizers.models.BPE)
    middle = window.first_at(window.stop - WINDOW_CHARACTERS // 2)

    def last_boundary(before: int) -> int | None:
        candidates = range(before, middle, -1)
        word_starts = (index for index in candidates if window.starts_word(index))
        return next(word_starts, before if inside_words and candidates else None)

    cut = last_boundary(window.first_at(window.stop - _MARGIN_CHARACTERS) - _AGREEING_TOKENS - 1)
    if cut is None:
        return None
    position = window.position(cut)
    lead_in = last_boundary(window.first_at(position - _MARGIN_CHARACTERS) - 1)
    if lead_in is None:
        return None
    skipped = cut - window.first_at(position)  # several tokens may start within one character
    for shift in _SHIFTS:
        following = _Window(backend, text, window.position(lead_in) - shift, WINDOW_CHARACTERS)
        resume = following.first_at(position) + skipped
        if following.around(resume) == window.around(cut):
            return cut, following, resume
    return None
