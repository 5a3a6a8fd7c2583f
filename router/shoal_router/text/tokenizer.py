"""The model's tokenizer, kept from blocking the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from tokenizers.decoders import DecodeStream

from shoal_router.errors import InvalidRequest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

T = TypeVar("T")

# Text up to this long takes about as long to tokenise as to hand to a thread.
_INLINE_CHARACTERS = 2000
_PIECE_CHARACTERS = 2**16
_CHARACTERS_IN_A_LONG_TOKEN = 8


class TokenSpan(NamedTuple):
    id: int
    text: str
    start: int  # offsets into the text's UTF-8 bytes
    stop: int


def require_unicode(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(
            f"{name} must be valid Unicode, but character {error.start} is the lone surrogate "
            f"U+{ord(text[error.start]):04X}"
        ) from None


class Tokenizer:
    def __init__(self, pretrained: "PreTrainedTokenizerFast", pool: Executor) -> None:
        # For chat templates. `--chat-template` and `--tokenizer-config-path` are already applied.
        self.pretrained = pretrained
        self._pool = pool
        self.backend = pretrained.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.special_texts: dict[int, str] = {
            token_id: token.content
            for token_id, token in self.backend.get_added_tokens_decoder().items()
            if token.special
        }
        letter = self.backend.encode("a")
        self._added_bos: list[int] = letter.ids[:1] if letter.special_tokens_mask[:1] == [1] else []
        # An ordinary token to put before others when decoding them, since decoders treat a first
        # token differently (they may strip its leading space).
        self.anchor: list[int] = self.backend.encode("a", add_special_tokens=False).ids[-1:]

    async def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Off the event loop when the text is long. Raises InvalidRequest."""
        return await self._run(self._encode, text, add_special_tokens)

    async def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Whether the text is far over this many tokens. It is counted a piece at a time.

        Tokenising a text whole takes about 200 times its size in memory.
        """
        if len(text) <= max(_PIECE_CHARACTERS, _CHARACTERS_IN_A_LONG_TOKEN * tokens):
            return False
        require_unicode("the prompt", text)
        count = 0
        for end in range(_PIECE_CHARACTERS, len(text), _PIECE_CHARACTERS):
            count += len(await self.encode(text[end - _PIECE_CHARACTERS : end]))
            if count > 2 * tokens:  # with a margin, as cutting the text adds tokens
                return True
        return False

    async def spans(self, text: str, *, add_special_tokens: bool = True) -> list[TokenSpan]:
        """As `encode`, with the position of each token in the text."""
        return await self._run(self._spans, text, add_special_tokens)

    async def chat_spans(self, text: str, ids: list[int] | None) -> list[TokenSpan]:
        """As `spans`, for a rendered chat. `ids` are its tokens, if the template produced them."""
        if ids is None:
            return await self.spans(text, add_special_tokens=False)
        return await asyncio.get_running_loop().run_in_executor(self._pool, self._spans_of_ids, ids)

    def truncate(self, ids: list[int], length: int) -> list[int]:
        """Keeps the end, and the BOS of a model that expects one."""
        if len(ids) <= length:
            return ids
        bos = self._added_bos if ids[:1] == self._added_bos else []
        return bos + ids[len(ids) - length + len(bos) :]

    def decode(self, ids: list[int]) -> str:
        text: str = self.backend.decode(ids, skip_special_tokens=True)
        return text

    async def _run(self, work: Callable[[str, bool], T], text: str, add_special_tokens: bool) -> T:
        require_unicode("the prompt", text)
        if len(text) <= _INLINE_CHARACTERS:
            return work(text, add_special_tokens)
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._pool, work, text, add_special_tokens)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Only the batch methods release the GIL.
        [encoding] = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids[1:] if add_special_tokens and self._doubles_bos(ids) else ids

    def _spans(self, text: str, add_special_tokens: bool) -> list[TokenSpan]:
        [encoding] = self.backend.encode_batch([text], add_special_tokens=add_special_tokens)
        ids = encoding.ids
        offset = [0, *accumulate(len(character.encode()) for character in text)]
        spans = [
            TokenSpan(token_id, text[start:stop], offset[start], offset[stop])
            for token_id, (start, stop) in zip(ids, encoding.offsets, strict=True)
        ]
        return spans[1:] if add_special_tokens and self._doubles_bos(ids) else spans

    def _spans_of_ids(self, ids: list[int]) -> list[TokenSpan]:
        stream = DecodeStream(skip_special_tokens=False)
        pieces = [stream.step(self.backend, token_id) or "" for token_id in ids]
        offset = [0, *accumulate(len(piece.encode()) for piece in pieces)]
        return list(map(TokenSpan, ids, pieces, offset, offset[1:]))

    def _doubles_bos(self, ids: list[int]) -> bool:
        return bool(self._added_bos) and ids[:2] == self._added_bos * 2
