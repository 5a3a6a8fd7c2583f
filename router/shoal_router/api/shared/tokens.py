"""Detokenising, for every API."""

from collections.abc import Sequence

from shoal_router.api.core.call import Call
from shoal_router.engine.bounds import require_token_ids


def text_of(call: Call, field: str, token_ids: Sequence[int]) -> str:
    """With special tokens. Blocks, and raises InvalidRequest."""
    require_token_ids(f"`{field}`", token_ids, call.engine.info.vocab_size)
    # Only the batch methods release the GIL.
    backend = call.engine.tokenizer.backend
    text: str = backend.decode_batch([list(token_ids)], skip_special_tokens=False)[0]
    return text
