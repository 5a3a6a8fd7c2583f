"""Grammars, as masks of the tokens that may come next.

Invariant: a mask allows an EOS token only where the output satisfies the grammar.
"""

import json
import math
import re
from collections.abc import Collection
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from shoal_router.errors import GenerationFailed, InvalidRequest
from shoal_router.request import Grammar
from shoal_router.text.grammar_trial import MAX_COMPILE_BYTES, MAX_COMPILE_SECONDS, is_affordable
from shoal_router.text.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 200_000
MAX_SCHEMA_DEPTH = 64
# One step through a regex can cost the square of its length, at any point in the output.
MAX_REGEX_CHARACTERS = 10_000

# Between the parts of a JSON value: a space, or a new line and its indent. Given no bound, a
# small model may write whitespace until it runs out of tokens.
JSON_WHITESPACE = r" |\n[ \t]{0,16}"

_EMBEDDED_SCHEMA = re.compile(r"%json\s*(?={)")


class Constraint:
    """How far one sequence has got in its grammar."""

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
        """A mask for the next token, and one more after each draft token that is allowed."""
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
        self._compile_once = lru_cache(maxsize=64)(self._compile)

    def compile(self, grammar: Grammar, vocab_size: int) -> Constraint:
        """For a worker thread. Raises InvalidRequest. Copy the result before advancing it."""
        if len(grammar.source) > MAX_GRAMMAR_CHARACTERS:
            raise InvalidRequest(
                f"a grammar must have at most {MAX_GRAMMAR_CHARACTERS} characters, "
                f"but this has {len(grammar.source)}"
            )
        compiled = self._compile_once(grammar, vocab_size)
        if isinstance(compiled, str):
            raise InvalidRequest(compiled)
        return compiled

    def _compile(self, grammar: Grammar, vocab_size: int) -> Constraint | str:
        """A refusal's reason is returned and not raised, so that the cache keeps it too."""
        try:
            source = _translate(grammar)
        except ValueError as error:
            return f"the grammar is not valid: {error}"
        if not is_affordable(source):
            return (
                f"the grammar takes over {MAX_COMPILE_SECONDS} s or {MAX_COMPILE_BYTES >> 30} GiB "
                "to compile: simplify it"
            )
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=limits)
        mask = matcher.compute_bitmask()[: math.ceil(vocab_size / 8)]
        if matcher.is_error():
            return f"the grammar is not valid: {_reason(matcher)}"
        return Constraint(matcher, mask, self._eos_token_ids)


def _translate(grammar: Grammar) -> str:
    source = grammar.source
    if grammar.kind == "regex":
        _check_regex_length("a regex", source)
        return LLMatcher.grammar_from_regex(source)
    if grammar.kind == "lark":
        end = 0
        while embedded := _EMBEDDED_SCHEMA.search(source, end):
            end = _check_schema(source, embedded.end())
        return LLMatcher.grammar_from_lark(source)
    _check_schema(source.lstrip(), 0)
    return LLMatcher.grammar_from_json_schema(
        source, defaults={"whitespace_pattern": JSON_WHITESPACE}
    )


def _check_schema(source: str, start: int) -> int:
    """Returns where the schema ends."""
    too_deep = ValueError(f"a schema may nest at most {MAX_SCHEMA_DEPTH} levels deep")
    try:
        schema, end = json.JSONDecoder().raw_decode(source, start)
    except RecursionError:
        raise too_deep from None
    unvisited = [(schema, 1)]
    while unvisited:
        value, depth = unvisited.pop()
        if isinstance(value, str):  # keys and values both may be patterns
            _check_regex_length("a string in a schema", value)
        elif isinstance(value, dict | list):
            if depth > MAX_SCHEMA_DEPTH:
                raise too_deep
            children = [*value, *value.values()] if isinstance(value, dict) else value
            unvisited += [(child, depth + 1) for child in children]
    return end


def _check_regex_length(name: str, text: str) -> None:
    if len(text) > MAX_REGEX_CHARACTERS:
        raise ValueError(
            f"{name} may have at most {MAX_REGEX_CHARACTERS} characters, but has {len(text)}"
        )


def _reason(matcher: LLMatcher) -> str:
    # After any error the matcher's stop_reason() is "InternalError", so only the words tell.
    if matcher.get_error().startswith("NoExtension"):
        return "no token can satisfy it"
    return " ".join(matcher.get_error().removesuffix("<non-verbose/>").split())[:500]
