"""Makes a model call tools: an instruction asks for one format, and a grammar enforces it.

A call is always `{"name": "f", "arguments": {...}}`, spelt exactly so. Bare calls are the whole
reply, one to a line. A model trained to put them between <tool_call> tags does that, and may write
text first. `reply.py` reads what these grammars allow.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shoal_router.chat.conversation import Chat, NamedTool, Tool
from shoal_router.errors import ToolError, shown
from shoal_router.request import Grammar

OPENING_TAG = "<tool_call>"
CLOSING_TAG = "</tool_call>"
MAX_NAME_CHARACTERS = 128

_COMBINATORS = frozenset({"allOf", "anyOf", "oneOf", "$ref"})
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclass(frozen=True)
class Tags:
    """Token ids. A grammar's text matches no added token, so each must be allowed by its id."""

    opening: int
    closing: int
    others: Sequence[int]  # added tokens that are ordinary text, such as <think>


@dataclass(frozen=True, kw_only=True)
class ToolUse:
    """What one reply may call."""

    tools: Sequence[Tool]
    optional: bool
    several: bool
    tags: Tags | None

    def instruction(self) -> str:
        if self.tags and self.optional:
            return ""  # the template has said it, in the words that the model was trained on
        if self.tags:
            return "Reply with a tool call."
        form = '{"name": <its name>, "arguments": <an object>}'
        how = f"reply with only this JSON{', one line for each call' * self.several}: {form}"
        if self.optional:
            return f"If you need a tool, {how}\nOtherwise reply in plain text."
        return f"Call a tool. To do so, {how}"

    def grammar(self) -> Grammar:
        rules = self._tagged_rules(self.tags) if self.tags else self._bare_rules()
        rules.append("call: " + " | ".join(f"call_{i}" for i in range(len(self.tools))))
        for i, tool in enumerate(self.tools):
            head = json.dumps(_head(tool.name))
            rules.append(f'call_{i}: {head} %json {json.dumps(_arguments_schema(tool))} "}}"')
        return Grammar("lark", "\n".join(rules))

    def _bare_rules(self) -> list[str]:
        calls = '" "? call' + r' ("\n" call)*' * self.several
        if not self.optional:
            return [f"start: {calls}"]
        return [f"start: TEXT? | {calls}", r"TEXT: /[ \t\r\n]*[^{ \t\r\n](?s:.*)/"]

    def _tagged_rules(self, tags: Tags) -> list[str]:
        calls = "tagged" + r' ("\n" tagged)*' * self.several
        tagged = rf'tagged: <[{tags.opening}]> "\n" call "\n" <[{tags.closing}]>'
        if not self.optional:
            return [f"start: {calls}", tagged]
        others = f" | <[{','.join(map(str, tags.others))}]>" if tags.others else ""
        text = f"TEXT: /(?s:.+)/ & ~/(?s:.*){OPENING_TAG}(?s:.*)/"
        return [f"start: (TEXT{others})* ({calls})?", tagged, text]


def tool_use(chat: Chat, tags: Tags | None) -> ToolUse | None:
    """None if the reply is to be plain text. Raises ToolError."""
    choice, tools = chat.tool_choice, chat.tools
    if choice == "none" or (choice == "auto" and not tools):
        return None
    if not tools:
        raise ToolError("`tool_choice` asks for a tool, but there are no `tools`")
    _check_names([tool.name for tool in tools])
    several = chat.parallel_tool_calls
    if several is None:
        several = tags is not None and choice in ("auto", "required")
    if choice not in ("auto", "required"):
        tools = [_named(tools, choice.name if isinstance(choice, NamedTool) else choice)]
    return ToolUse(tools=tools, optional=choice == "auto", several=several, tags=tags)


def spell_call(name: str, arguments: str) -> str:
    return f"{_head(name)}{arguments}}}"


def _head(name: str) -> str:
    return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '


def _check_names(names: Sequence[str]) -> None:
    for name in names:
        if not 1 <= len(name) <= MAX_NAME_CHARACTERS:
            raise ToolError(
                f"a tool's name has {len(name)} characters, "
                f"and must have 1 to {MAX_NAME_CHARACTERS}"
            )
        if names.count(name) > 1:
            raise ToolError(f"two tools are named {name!r}")


def _named(tools: Sequence[Tool], name: str) -> Tool:
    for tool in tools:
        if tool.name == name:
            return tool
    names = ", ".join(tool.name for tool in tools)
    raise ToolError(f"`tool_choice` is {shown(name)}: use auto, none, required or a tool: {names}")


def _arguments_schema(tool: Tool) -> dict[str, Any]:
    schema = tool.function.get("parameters") or {"properties": {}}
    if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
        raise ToolError(f"the `parameters` of {tool.name!r} must be a JSON schema for an object")
    # Unless the schema says otherwise, a function takes only the arguments that it lists.
    closed = "properties" in schema and _COMBINATORS.isdisjoint(schema)
    return {
        **({"additionalProperties": False} if closed else {}),
        **schema,
        "type": "object",
        "x-guidance": {**_SPACING, "lenient": not tool.function.get("strict")},
    }
