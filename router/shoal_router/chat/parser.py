"""Turns the events of one choice into the parts of a reply."""

from shoal_router.chat.parts import TOOL_CALLS, CallArguments, CallStart, End, Part, Text
from shoal_router.chat.reply import ReplyParser
from shoal_router.chat.tools import ToolUse
from shoal_router.request import Event


class Parser:
    def __init__(self, use: ToolUse | None) -> None:
        self._reply = ReplyParser(use)

    def feed(self, event: Event) -> list[Part]:
        """The parts that this event completes. The event with `finish` gives `End` last."""
        delta = self._reply.feed(event.text, last=event.finish is not None)
        parts: list[Part] = [Text(delta.text)] if delta.text else []
        for call in delta.calls:
            if call.opens:
                parts.append(CallStart(call.index, call.opens.id, call.opens.name))
            if call.arguments:
                parts.append(CallArguments(call.index, call.arguments))
        if event.finish:
            reason = event.finish.reason
            parts.append(End(TOOL_CALLS if self._reply.ends_in_calls(reason) else reason, 0))
        return parts
