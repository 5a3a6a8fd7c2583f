"""Detokenising, for every API."""

from collections.abc import Sequence

from shoal_router.api.core.call import Call
from shoal_router.engine.bounds import require_token_ids


def detokenized(
    call: Call, field: str, lists: Sequence[Sequence[int]], *, skip_special_tokens: bool = False
) -> list[str]:
    """Blocks. Raises InvalidRequest for an id that the tokenizer would silently leave out."""
    for token_ids in lists:
        require_token_ids(f"`{field}`", token_ids, call.engine.info.vocab_size)
    backend = call.engine.tokenizer.backend
    texts: list[str] = backend.decode_batch(list(map(list, lists)), skip_special_tokens)
    return texts
