"""Turns a request's grammar into llguidance's form, if it is within the limits on its size."""

import json
import re

from llguidance import LLMatcher

from shoal_router.request import Grammar

MAX_GRAMMAR_CHARACTERS = 200_000
MAX_SCHEMA_DEPTH = 64
# One step through a regex can cost the square of its length, at any point in the output.
MAX_REGEX_CHARACTERS = 10_000

# Between the parts of a JSON value: a space, or a new line and its indent. Given no bound, a
# small model may write whitespace until it runs out of tokens.
JSON_WHITESPACE = r" |\n[ \t]{0,16}"

_EMBEDDED_SCHEMA = re.compile(r"%json\s*(?={)")


def translate(grammar: Grammar) -> str:
    """Raises ValueError."""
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
