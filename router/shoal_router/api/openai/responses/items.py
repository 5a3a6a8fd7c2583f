"""The items of a request's `input`. Each becomes a piece of a message."""

import json
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from shoal_router.api.http.fields import Body, Items
from shoal_router.api.openai.responses.tools import CUSTOM_ARGUMENT, ResponsesTool, qualified
from shoal_router.api.v1.turns import paragraphs
from shoal_router.chat.conversation import Message, ToolCall
from shoal_router.errors import Refused, shown

NOTHING_STORED = "Shoal stores nothing, so send the whole conversation in `input`"

_TEXT_TYPES = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")


class InputPart(Body):
    type: str = Field(description="Any kind of text, such as `input_text` or `output_text`.")
    text: str = ""
    refusal: str = ""


def _text_of(content: str | list[InputPart] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if part.type not in _TEXT_TYPES:
            raise Refused(f"`input` has a part of type {shown(part.type)}: only text is supported")
    return paragraphs(part.text or part.refusal for part in content)


class MessageItem(Body):
    type: Literal["message"] | None = None
    role: Literal["user", "assistant", "system", "developer"]
    content: str | Items[InputPart] | None = None

    def piece(self) -> Message:
        return Message(role=self.role, content=_text_of(self.content))


class ReasoningItem(Body):
    """Another server's `encrypted_content` cannot be read, so its summary stands in."""

    type: Literal["reasoning"]
    content: Items[InputPart] | None = None
    summary: Items[InputPart] | None = None

    def piece(self) -> Message:
        reasoning = _text_of(self.content) or _text_of(self.summary)
        return Message(role="assistant", content=None, reasoning_content=reasoning)


class CallItem(Body):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = Field("", description="JSON, for a function.")
    input: str = Field("", description="Free text, for a custom tool.")

    def piece(self) -> Message:
        arguments = self.arguments or "{}"
        if self.type == "custom_tool_call":
            arguments = json.dumps({CUSTOM_ARGUMENT: self.input}, ensure_ascii=False)
        call = ToolCall(self.call_id, qualified(self.namespace, self.name), arguments)
        return Message(role="assistant", content=None, tool_calls=[call])


class CallOutputItem(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    name: str | None = None
    output: str | Items[InputPart]

    def piece(self) -> Message:
        content = _text_of(self.output)
        return Message(role="tool", content=content, name=self.name, tool_call_id=self.call_id)


class AdditionalToolsItem(Body):
    """Adds to the request's `tools`."""

    type: Literal["additional_tools"]
    tools: Items[ResponsesTool]


_TAGS = {
    "message": "<message>",
    "reasoning": "<reasoning>",
    "function_call": "<call>",
    "custom_tool_call": "<call>",
    "function_call_output": "<output>",
    "custom_tool_call_output": "<output>",
    "additional_tools": "<tools>",
}


def _tag(item: Any) -> str:
    fields = item if isinstance(item, dict) else getattr(item, "__dict__", {})
    kind = fields.get("type") or ("item_reference" if fields.keys() == {"id"} else "message")
    if kind == "item_reference":
        raise Refused(f"`input` refers to an earlier item by its id: {NOTHING_STORED}")
    if not isinstance(kind, str) or kind not in _TAGS:
        raise Refused(
            f"`input` has an item of type {shown(kind)}, and takes only: {', '.join(_TAGS)}"
        )
    return _TAGS[kind]


InputItem = Annotated[
    Annotated[MessageItem, Tag("<message>")]
    | Annotated[ReasoningItem, Tag("<reasoning>")]
    | Annotated[CallItem, Tag("<call>")]
    | Annotated[CallOutputItem, Tag("<output>")]
    | Annotated[AdditionalToolsItem, Tag("<tools>")],
    Discriminator(_tag),
]
