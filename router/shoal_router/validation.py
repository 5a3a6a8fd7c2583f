"""Turns a request into one that is known to be runnable."""

from dataclasses import dataclass

from shoal_router.request import Request


@dataclass(frozen=True, kw_only=True)
class Prepared:
    request: Request
    token_ids: list[int]  # the prompt, after `truncate`
    max_new_tokens: int
    seed: int | None  # None when greedy
