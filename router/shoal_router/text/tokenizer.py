"""The model's tokenizer."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


class TokenSpan(NamedTuple):
    id: int
    text: str
    start: int  # offsets into the text's UTF-8 bytes
    stop: int


class Tokenizer:
    # For chat templates. `--chat-template` and `--tokenizer-config-path` are already applied.
    pretrained: "PreTrainedTokenizerFast"

    async def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Off the event loop when the text is long. Raises InvalidRequest."""
        raise NotImplementedError

    async def spans(self, text: str, *, add_special_tokens: bool = True) -> list[TokenSpan]:
        """As `encode`, with the place of each token in the text."""
        raise NotImplementedError
