"""The model's chat template, rendered by transformers so that the prompt is exactly theirs.

What a template cannot show (tools, calls, their results) is first put into the messages as text.
"""

import inspect
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from shoal_router.chat.conversation import Chat, Message, Tool, ToolCall
from shoal_router.chat.tools import CLOSING_TAG, OPENING_TAG, Tags, ToolUse, spell_call
from shoal_router.errors import Refused, TemplateError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

logger = logging.getLogger(__name__)

_QUESTION = Message(role="user", content="Hello")


@dataclass(frozen=True)
class _Shows:
    tools: bool
    calls_and_results: bool
    developer_role: bool


class ChatTemplate:
    def __init__(self, tokenizer: "PreTrainedTokenizerFast") -> None:
        self._tokenizer = tokenizer
        self._options = frozenset(inspect.signature(tokenizer.apply_chat_template).parameters)
        # A model may have one template for chats with tools and another for those without.
        self._shows = {with_tools: self._probe(with_tools) for with_tools in (False, True)}
        self.tags = self._find_tags() if self._shows[True].tools else None
        if tokenizer.chat_template:
            try:
                self._apply([_QUESTION], (), tokenize=False)
            except TemplateError as error:
                logger.warning("A chat of one user message fails: %s", error)

    def render(self, chat: Chat, use: ToolUse | None) -> tuple[str, list[int] | None]:
        """Blocks, for long if the chat is long. Raises TemplateError.

        The ids come too if the text does not decide them: a tokenizer may ask that control tokens
        inside messages be read as plain text.
        """
        if not self._tokenizer.chat_template:
            raise TemplateError(
                "this model has no chat template: start the server with --chat-template FILE, "
                "or send a plain prompt to /v1/completions or /generate"
            )
        if reserved := self._options.intersection(chat.template_variables):
            raise Refused(f"`chat_template_kwargs` cannot set `{min(reserved)}`")
        shows = self._shows[use is not None]
        messages = list(chat.messages)
        if use is not None:
            instruction = use.instruction() if chat.tool_prompt is None else chat.tool_prompt
            listing = "" if shows.tools else _list_tools(use.tools)
            messages = _tell_user_turn(messages, listing, instruction)
        if not shows.calls_and_results:
            messages = list(_calls_and_results_as_text(messages))
        if not shows.developer_role:
            messages = [replace(m, role="system") if m.role == "developer" else m for m in messages]
        tools = use.tools if use and shows.tools else ()
        options = {**_switches(chat), **chat.template_variables, **_ending(chat.messages)}
        text = self._apply(messages, tools, tokenize=False, **options)
        if not self._tokenizer.sanitize_control_tokens:
            return text, None
        return text, self._apply(messages, tools, return_dict=False, **options)

    def _apply(self, messages: Sequence[Message], tools: Sequence[Tool], /, **options: Any) -> Any:
        try:
            return self._tokenizer.apply_chat_template(
                [_for_template(message) for message in messages],
                tools=[{"type": "function", "function": tool.function} for tool in tools] or None,
                **options,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateError(f"the chat template refused these messages: {error}") from None

    def _probe(self, with_tools: bool) -> _Shows:
        """Renders samples to see what comes out, which is surer than reading the template."""
        function = {"name": "lookup", "description": "TOOL?", "parameters": _PROBE_SCHEMA}
        tools = [Tool(function)] if with_tools else []

        def shows(messages: Sequence[Message], *marks: str) -> bool:
            try:
                text = self._apply(messages, tools, tokenize=False)
            except TemplateError:
                return False
            return all(mark in text for mark in marks)

        call = ToolCall("123456789", "lookup", '{"key": "CALL?"}')
        exchange = [
            _QUESTION,
            Message(role="assistant", content=None, tool_calls=[call]),
            Message(role="tool", content="RESULT?", name=call.name, tool_call_id=call.id),
        ]
        return _Shows(
            tools=shows([_QUESTION], "TOOL?"),
            calls_and_results=shows(exchange, "CALL?", "RESULT?"),
            developer_role="developer" in str(self._tokenizer.chat_template),
        )

    def _find_tags(self) -> Tags | None:
        added = self._tokenizer.added_tokens_decoder
        shown = {token.content: id_ for id_, token in added.items() if not token.special}
        trained = OPENING_TAG in str(self._tokenizer.chat_template)
        if not (trained and OPENING_TAG in shown and CLOSING_TAG in shown):
            return None
        return Tags(shown.pop(OPENING_TAG), shown.pop(CLOSING_TAG), sorted(shown.values()))


_PROBE_SCHEMA = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "What to look up."}},
    "required": ["key"],
}


def _switches(chat: Chat) -> dict[str, object]:
    """The reasoning settings, under the names that templates know them by."""
    effort, thinking = chat.reasoning_effort, chat.thinking
    if thinking is None and effort is not None:
        thinking = effort != "none"
    switches: dict[str, object] = {} if effort is None else {"reasoning_effort": effort}
    if thinking is not None:
        switches |= {"enable_thinking": thinking, "thinking": thinking}
    return switches


def _ending(messages: Sequence[Message]) -> dict[str, bool]:
    continued = messages[-1].role == "assistant" and not messages[-1].tool_calls
    return {"continue_final_message": continued, "add_generation_prompt": not continued}


def _for_template(message: Message) -> dict[str, Any]:
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": _parsed(call.arguments)},
        }
        for call in message.tool_calls
    ]
    fields = {**vars(message), "tool_calls": calls or None}
    return {name: value for name, value in fields.items() if value is not None}


def _parsed(arguments: str) -> object:
    """Templates expect an object. Those of a call that was cut short stay as text."""
    try:
        return from_json(arguments or "{}")
    except ValueError:
        return arguments


def _list_tools(tools: Sequence[Tool]) -> str:
    lines = (json.dumps(tool.function, ensure_ascii=False) for tool in tools)
    return "\n".join(["You have these tools:", *lines])


def _tell_user_turn(messages: list[Message], *paragraphs: str) -> list[Message]:
    """Adds to the last user message, so that the prompt only grows as calls and results follow."""
    users = [i for i, message in enumerate(messages) if message.role == "user"]
    i = users[-1] if users else 0
    content = "\n\n".join(filter(None, [messages[i].content, *paragraphs]))
    return [*messages[:i], replace(messages[i], content=content), *messages[i + 1 :]]


def _calls_and_results_as_text(messages: Sequence[Message]) -> Iterator[Message]:
    """Results become one user message, since some templates insist that roles alternate."""
    names = {call.id: call.name for message in messages for call in message.tool_calls}

    def as_result(message: Message) -> str:
        name = message.name or names.get(message.tool_call_id or "", "The tool")
        return f"{name} returned: {message.content or ''}"

    for are_results, group in groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            yield Message(role="user", content="\n".join(map(as_result, group)))
            continue
        for message in group:
            if message.tool_calls:
                calls = [spell_call(call.name, call.arguments) for call in message.tool_calls]
                content = "\n".join(filter(None, [message.content, *calls]))
                message = replace(message, content=content, tool_calls=())
            yield message
