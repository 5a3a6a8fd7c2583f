"""Grammars, as masks of the tokens that may come next.

Invariant: a mask allows an EOS token only where the output satisfies the grammar.
"""

import json
from collections.abc import Collection
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from shoal_router.errors import GenerationFailed, InvalidRequest
from shoal_router.request import Grammar
from shoal_router.text.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 200_000
MAX_SCHEMA_DEPTH = 64

# Between the parts of a JSON value: a space, or a new line and its indent. Given no bound, a
# small model may write whitespace until it runs out of tokens.
JSON_WHITESPACE = r" |\n[ \t]{0,16}"


class Constraint:
    """One sequence's place in its grammar."""

    def __init__(self, matcher: LLMatcher, mask: bytes, eos_token_ids: Collection[int]) -> None:
        self._matcher = matcher
        self._mask = mask
        self._eos_token_ids = eos_token_ids

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._mask, self._eos_token_ids)

    def advance(self, token_id: int) -> None:
        if self._matcher.consume_token(token_id):
            self._mask = self._matcher.compute_bitmask()[: len(self._mask)]
        if self._matcher.is_error():
            raise GenerationFailed(f"the grammar cannot continue: {_reason(self._matcher)}")

    def masks(self, draft: list[int]) -> list[bytes]:
        """For the next token, and for the one after each draft token that the grammar allows."""
        masks = [self._mask]
        ahead = self.copy() if draft else self
        for token_id in draft:
            if token_id in self._eos_token_ids or not ahead._allows(token_id):
                break
            try:
                ahead.advance(token_id)
            except GenerationFailed:
                break  # to be reported if the token is really sampled
            masks.append(ahead._mask)
        return masks

    def _allows(self, token_id: int) -> bool:
        byte, bit = divmod(token_id, 8)
        return byte < len(self._mask) and bool(self._mask[byte] >> bit & 1)


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, eos_token_ids: Collection[int]) -> None:
        """Holds the GIL for a second or so. Raises ValueError for a tokenizer that won't do."""
        if not eos_token_ids:
            raise ValueError("the model has no EOS token")
        self._eos_token_ids = eos_token_ids
        self._tokenizer = LLTokenizer(tokenizer.backend.to_str(), eos_token=list(eos_token_ids))
        self._compile_once = lru_cache(maxsize=32)(self._compile)

    def compile(self, grammar: Grammar, vocab_size: int) -> Constraint:
        """For a worker thread. Raises InvalidRequest. Copy the result before advancing it."""
        if len(grammar.source) > MAX_GRAMMAR_CHARACTERS:
            raise InvalidRequest(
                f"a grammar must have at most {MAX_GRAMMAR_CHARACTERS} characters, "
                f"but this has {len(grammar.source)}"
            )
        return self._compile_once(grammar, vocab_size)

    def _compile(self, grammar: Grammar, vocab_size: int) -> Constraint:
        try:
            source = _translate(grammar)
        except ValueError as error:
            raise InvalidRequest(f"the grammar is not valid: {error}") from None
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=limits)
        mask = matcher.compute_bitmask()[: -(-vocab_size // 8)]
        if matcher.is_error():
            raise InvalidRequest(f"the grammar is not valid: {_reason(matcher)}")
        return Constraint(matcher, mask, self._eos_token_ids)


def _translate(grammar: Grammar) -> str:
    if grammar.kind == "regex":
        return LLMatcher.grammar_from_regex(grammar.source)
    if grammar.kind == "lark":
        return LLMatcher.grammar_from_lark(grammar.source)
    if _is_too_deep(grammar.source):
        raise ValueError(f"a schema may nest at most {MAX_SCHEMA_DEPTH} levels deep")
    return LLMatcher.grammar_from_json_schema(
        grammar.source, defaults={"whitespace_pattern": JSON_WHITESPACE}
    )


def _is_too_deep(schema: str) -> bool:
    try:
        level = [json.loads(schema)]
    except RecursionError:
        return True
    for _ in range(MAX_SCHEMA_DEPTH):
        level = [
            child
            for value in level
            if isinstance(value, dict | list)
            for child in (value.values() if isinstance(value, dict) else value)
        ]
    return any(isinstance(value, dict | list) for value in level)


def _reason(matcher: LLMatcher) -> str:
    return " ".join(matcher.get_error().split())[:500]
