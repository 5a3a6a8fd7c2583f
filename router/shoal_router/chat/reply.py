"""Splits a reply into text and tool calls as it arrives.

For any input, however it is cut into pieces:
- the deltas, joined, are `text` and `calls`, and these do not depend on where the cuts fell;
- nothing raises. Output that no grammar in `tools.py` allows gives no call, or an unfinished one.
A reply with no call in it comes out as it went in.
"""

import json
import re
import secrets
import string
from collections.abc import Callable
from dataclasses import dataclass, field

from shoal_router.chat.conversation import ToolCall
from shoal_router.chat.tools import OPENING_TAG, ToolUse
from shoal_router.request import FinishReason

_SPACE = " \t\r\n"
_JSON_STRING = r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'
_HEAD = re.compile(rf'\{{"name": ({_JSON_STRING}), "arguments": ')


@dataclass(frozen=True, slots=True)
class CallDelta:
    index: int
    arguments: str
    opens: ToolCall | None = None  # a call's first delta gives its id and name


@dataclass(slots=True)
class Delta:
    text: str = ""
    calls: list[CallDelta] = field(default_factory=list)


class ReplyParser:
    """Each state reads what it can of `_unread`, and names the next state if it has finished."""

    def __init__(self, use: ToolUse | None) -> None:
        self._state: Callable[[Delta], None] = self._in_plain_text
        if use is not None:
            self._state = self._before_tag if use.tags else self._at_start
        self._unread = ""
        self._text: list[str] = []
        self._calls: list[tuple[ToolCall, list[str]]] = []
        self._depth = 0
        self._in_string = False
        self._escaped = False

    @property
    def text(self) -> str:
        return "".join(self._text)

    @property
    def calls(self) -> list[ToolCall]:
        return [ToolCall(call.id, call.name, "".join(pieces)) for call, pieces in self._calls]

    def ends_in_calls(self, reason: FinishReason) -> bool:
        """Whether the reply is calls that can be run, and was not cut short."""
        whole = bool(self._calls) and self._state == self._before_head
        return whole and reason != FinishReason.LENGTH

    def feed(self, piece: str, *, last: bool) -> Delta:
        self._unread += piece
        delta = Delta()
        state = None
        while state != self._state:
            state = self._state
            state(delta)
        if last and state in (self._at_start, self._before_tag):
            self._in_plain_text(delta)
        self._text.append(delta.text)
        return delta

    def _take(self, count: int) -> str:
        taken, self._unread = self._unread[:count], self._unread[count:]
        return taken

    def _in_plain_text(self, delta: Delta) -> None:
        delta.text += self._unread
        self._unread = ""

    def _at_start(self, _: Delta) -> None:
        if first := self._unread.lstrip(_SPACE)[:1]:
            self._state = self._before_head if first == "{" else self._in_plain_text

    def _before_tag(self, delta: Delta) -> None:
        """Holds back what may yet be the tag, and the space before it, which is not text."""
        before, tag, _ = self._unread.partition(OPENING_TAG)
        if tag:
            self._state = self._before_head
        elif (start := before.rfind("<")) >= 0 and OPENING_TAG.startswith(before[start:]):
            before = before[:start]
        delta.text += self._take(len(before.rstrip(_SPACE)))

    def _before_head(self, delta: Delta) -> None:
        """Skips the tags and brackets between calls."""
        if head := _HEAD.search(self._unread):
            self._take(head.end())
            call = ToolCall(_call_id(), json.loads(head[1]), "")
            delta.calls.append(CallDelta(len(self._calls), "", opens=call))
            self._calls.append((call, []))
            self._state = self._in_arguments

    def _in_arguments(self, delta: Delta) -> None:
        count = 0
        for character in self._unread:
            count += 1
            if self._closes_arguments(character):
                self._state = self._before_head
                break
        if not (arguments := self._take(count)):
            return
        self._calls[-1][1].append(arguments)
        index = len(self._calls) - 1
        # One delta for each call in a chunk: some clients cannot join two.
        opens = delta.calls.pop().opens if delta.calls else None
        delta.calls.append(CallDelta(index, arguments, opens))

    def _closes_arguments(self, character: str) -> bool:
        if self._escaped:
            self._escaped = False
        elif self._in_string:
            self._escaped = character == "\\"
            self._in_string = character != '"'
        elif character == '"':
            self._in_string = True
        elif character in "{}":
            self._depth += 1 if character == "{" else -1
            return self._depth == 0
        return False


def _call_id() -> str:
    """Nine letters and digits: Mistral's templates refuse any other id when it is fed back."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
