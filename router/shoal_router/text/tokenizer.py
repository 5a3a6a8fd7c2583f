"""The model's tokenizer, kept from blocking the event loop or taking much memory."""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import cache, partial
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import TYPE_CHECKING, TypeVar

from tokenizers.decoders import ByteLevel, DecodeStream
from tokenizers.models import BPE, Unigram
from typing_extensions import TypedDict

from shoal_router.errors import InvalidRequest
from shoal_router.offload import Offloader
from shoal_router.text.control_tokens import QuotedEncoder, has_quotes
from shoal_router.text.windows import WINDOW_CHARACTERS, Piece, encode_in_windows

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

T = TypeVar("T")

_SPANS_IN_A_PIECE = 4096


class TokenSpan(TypedDict):
    """`start` and `stop` are offsets into the text's UTF-8 bytes."""

    id: int
    text: str
    start: int
    stop: int


class TooManyTokens(Exception):
    """Tokenising stopped before the end of the text, which was already over the limit."""

    def __init__(self, counted: int) -> None:
        self.counted = counted


def require_unicode(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(
            f"{name} must be valid Unicode, but character {error.start} is the lone surrogate "
            f"U+{ord(text[error.start]):04X}"
        ) from None


class Tokenizer:
    def __init__(self, pretrained: "PreTrainedTokenizerFast", offloader: Offloader) -> None:
        # For chat templates. `--chat-template` and `--tokenizer-config-path` are already applied.
        self.pretrained = pretrained
        self._offloader = offloader
        self.backend = pretrained.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.special_texts: dict[int, str] = {
            token_id: token.content
            for token_id, token in self.backend.get_added_tokens_decoder().items()
            if token.special
        }
        # The special tokens that the tokenizer adds before and after any text.
        letter = self.backend.encode("a")
        own = [index for index, added in enumerate(letter.special_tokens_mask) if not added] or [0]
        self._added_before: list[int] = letter.ids[: own[0]]
        self._added_after: list[int] = letter.ids[own[-1] + 1 :]
        self._added_bos = self._added_before[:1]
        # An ordinary token to put before others when decoding them, since decoders treat a first
        # token differently (they may strip its leading space).
        self.anchor: list[int] = self.backend.encode("a", add_special_tokens=False).ids[-1:]
        # Byte-level BPE only joins its tokens' bytes, so whole characters need no context.
        self.ignores_context = isinstance(self.backend.decoder, ByteLevel)
        decode = partial(self.backend.decode, skip_special_tokens=True)
        self.text_alone: Callable[[int], str] = cache(lambda each: decode([each]))

    def stop_caching_words(self) -> None:
        """For a tokenizer that may be unloaded: each thread's cache of words would outlive it.

        Tokenising then takes about 1.5 times as long.
        """
        if isinstance(model := self.backend.model, BPE | Unigram):
            model._resize_cache(0)

    async def encode(
        self,
        text: str,
        *,
        add_special_tokens: bool = True,
        keep: int | None = None,
        give_up_after: int | None = None,
    ) -> list[int]:
        """The text's token ids, truncated to `keep` if that is given. Raises InvalidRequest.

        Raises TooManyTokens if it has passed `give_up_after` tokens with much of the text left.
        """
        require_unicode("the prompt", text)
        if len(text) <= WINDOW_CHARACTERS:
            ids = await self._offloader.task(len(text)).run(self._encode, text, add_special_tokens)
            return ids if keep is None else self.truncate(ids, keep)
        ids = []
        async for piece in self._offloaded(self._pieces(text, add_special_tokens), len(text)):
            ids += piece.ids
            left = len(text) - piece.origin
            if keep is not None:
                ids = self.truncate(ids, keep)
            elif give_up_after and len(ids) > give_up_after and left > 3 * WINDOW_CHARACTERS:
                raise TooManyTokens(len(ids))
        return ids

    async def encode_chat(self, text: str, encoder: QuotedEncoder) -> list[int]:
        """As `encode`, for a template's output, in which control tokens may be quoted."""
        if not has_quotes(text):
            return await self.encode(text, add_special_tokens=False)
        require_unicode("the prompt", text)
        pieces = self._offloaded(encoder.pieces(text), len(text))
        return [token_id async for piece in pieces for token_id in piece]

    async def encode_part(self, text: str, enough: int, *, from_end: bool) -> list[int]:
        """All of a short text's ids, with no special token added. Raises InvalidRequest.

        Of a long text, only `enough` or more from its start, or from its end.
        """
        if len(text) <= WINDOW_CHARACTERS:
            return await self.encode(text, add_special_tokens=False)
        require_unicode("the prompt", text)
        ids: list[int] = []
        async for piece in self._offloaded(self._pieces(text, False), len(text)):
            ids = ids[-enough:] + piece.ids
            if len(ids) >= enough and not from_end:
                break
        return ids

    def spans(
        self, text: str, *, add_special_tokens: bool = True
    ) -> AsyncIterator[list[TokenSpan]]:
        """As `encode`, with the position of each token in the text, a few thousand at a time."""
        require_unicode("the prompt", text)
        return self._offloaded(self._spans(text, add_special_tokens), len(text))

    def chat_spans(self, text: str, ids: list[int] | None) -> AsyncIterator[list[TokenSpan]]:
        """As `spans`, for a rendered chat. `ids` are its tokens, if they are known already."""
        if ids is None:
            return self.spans(text, add_special_tokens=False)
        return self._offloaded(self._spans_of_ids(ids), len(text))

    def truncate(self, ids: list[int], length: int) -> list[int]:
        """Keeps the end, and the BOS of a model that expects one."""
        if len(ids) <= length:
            return ids
        bos = self._added_bos if ids[:1] == self._added_bos else []
        return bos + ids[len(ids) - length + len(bos) :]

    def decode(self, ids: list[int]) -> str:
        text: str = self.backend.decode(ids, skip_special_tokens=True)
        return text

    async def _offloaded(self, pieces: Iterator[T], size: int) -> AsyncIterator[T]:
        task = self._offloader.task(size)
        while (piece := await task.run(lambda: next(pieces, None))) is not None:
            yield piece

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Only the batch methods release the GIL.
        [encoding] = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids[1:] if add_special_tokens and self._doubles_bos(ids) else ids

    def _pieces(self, text: str, add_special_tokens: bool) -> Iterator[Piece]:
        pieces = encode_in_windows(self.backend, text)
        if not add_special_tokens:
            yield from pieces
            return
        first, before = next(pieces), self._added_before
        if self._doubles_bos(before + first.ids[:1]):
            before = before[1:]
        yield Piece(before + first.ids, [(0, 0)] * len(before) + first.offsets)
        yield from pieces
        if self._added_after:
            yield Piece(self._added_after, [(0, 0)] * len(self._added_after))

    def _spans(self, text: str, add_special_tokens: bool) -> Iterator[list[TokenSpan]]:
        origin = origin_byte = 0  # one place in the text, in characters and in bytes
        for piece in self._pieces(text, add_special_tokens):
            if piece.origin < origin:  # a special token after the text has the offsets (0, 0)
                origin = origin_byte = 0
            origin_byte += len(text[origin : piece.origin].encode())
            origin = piece.origin
            part = text[origin : origin + max(map(itemgetter(1), piece.offsets), default=0)]
            byte = _byte_offsets(part, origin_byte)
            yield [
                {"id": token_id, "text": part[start:stop], "start": byte[start], "stop": byte[stop]}
                for token_id, (start, stop) in zip(piece.ids, piece.offsets, strict=True)
            ]

    def _spans_of_ids(self, ids: list[int]) -> Iterator[list[TokenSpan]]:
        stream, byte = DecodeStream(skip_special_tokens=False), 0
        for first in range(0, len(ids), _SPANS_IN_A_PIECE):
            some = ids[first : first + _SPANS_IN_A_PIECE]
            texts = [stream.step(self.backend, token_id) or "" for token_id in some]
            offsets = list(accumulate((len(text.encode()) for text in texts), initial=byte))
            byte = offsets[-1]
            yield [
                {"id": token_id, "text": text, "start": start, "stop": stop}
                for token_id, text, (start, stop) in zip(
                    some, texts, pairwise(offsets), strict=True
                )
            ]

    def _doubles_bos(self, ids: list[int]) -> bool:
        return bool(self._added_bos) and ids[:2] == self._added_bos * 2


def _byte_offsets(text: str, first: int) -> Sequence[int]:
    """Of each character in UTF-8, and of the end, if the text begins at byte `first`."""
    if text.isascii():
        return range(first, first + len(text) + 1)
    return list(accumulate((len(character.encode()) for character in text), initial=first))
