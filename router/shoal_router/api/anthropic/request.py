"""The body of /v1/messages and of /v1/messages/count_tokens."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Literal

from pydantic import Field

from shoal_router.api.anthropic.content import AnthropicMessage, TextBlock, system_text
from shoal_router.api.call import Call
from shoal_router.api.http.fields import Body, Items, schema_grammar
from shoal_router.api.v1.chat import ChatFields
from shoal_router.api.v1.fields import first_set
from shoal_router.api.v1.tools import check_built_in, function_tool
from shoal_router.api.v1.turns import join_turns, paragraphs
from shoal_router.api.v1.unsupported import IN_CHATS, ONE_CHOICE, Unsupported
from shoal_router.chat.conversation import Chat, Message, NamedTool, Tool, check_chat_size
from shoal_router.errors import ToolError
from shoal_router.request import Grammar, Request


class AnthropicTool(Body):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: Items[dict[str, Any]] | None = None
    strict: bool | None = None

    @property
    def is_built_in(self) -> bool:
        """Whether only Anthropic's own models and servers know what it takes."""
        return self.input_schema is None and self.type not in (None, "custom")

    def tool(self) -> Tool:
        if self.name is None:
            raise ToolError("each tool needs a `name`")
        examples = (json.dumps(each, ensure_ascii=False) for each in self.input_examples or ())
        description = paragraphs([self.description, *(f"Example: {each}" for each in examples)])
        return function_tool(self.name, description or None, self.input_schema, self.strict)


class AnthropicToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def choice(self) -> str | NamedTool:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise ToolError("a `tool_choice` of type `tool` needs a `name`")
        return NamedTool(self.name)


class OutputFormat(Body):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = Field(None, description="As `reasoning_effort`.")
    format: OutputFormat | None = None


class MessagesRequest(ChatFields):
    _UNSUPPORTED: ClassVar[Mapping[str, Unsupported]] = IN_CHATS | {
        "mcp_servers": Unsupported("connect to them in the client, and list their `tools`"),
        "container": Unsupported("Shoal runs no code, so give the model a tool that does"),
        "thread": Unsupported("Shoal stores nothing, so send the whole conversation"),
        "compaction": Unsupported("shorten `messages`, or set `truncate`"),
        "response_format": Unsupported("use `output_config.format`"),
        "n": ONE_CHOICE,
    }

    messages: Items[AnthropicMessage]
    system: str | Items[TextBlock] | None = None
    stop_sequences: Items[str] | None = Field(None, description="As `stop`.")
    tools: Items[AnthropicTool] | None = None
    tool_choice: AnthropicToolChoice | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = Field(None, description="As `output_config.format`.")

    @cached_property
    def built_in_tools(self) -> list[str]:
        return [str(tool.type) for tool in self.tools or () if tool.is_built_in]

    def chat(self) -> Chat:
        check_chat_size(len(self.messages), len(self.tools or ()))
        pieces = [piece for message in self.messages for piece in message.pieces()]
        if system := system_text(self.system):
            pieces.insert(0, Message(role="system", content=system))
        messages = join_turns(pieces)
        tools = [tool.tool() for tool in self.tools or () if not tool.is_built_in]
        check_chat_size(len(messages), len(tools))  # each tool's result is now a message
        choice = self.tool_choice or AnthropicToolChoice(type="auto")
        if choice.type != "none":
            check_built_in(self.built_in_tools, tools)
        one_call = choice.disable_parallel_tool_use
        chat = Chat(
            messages=messages,
            tools=tools,
            tool_choice=choice.choice(),
            parallel_tool_calls=None if one_call is None else not one_call,
        )
        return self.with_template_options(chat)

    def request(self, call: Call) -> Request:
        """As in Anthropic's API, the context may end a reply before `max_tokens` does."""
        return replace(super().request(call), fit_context=True)

    def stop_strings(self) -> list[str]:
        return [*(self.stop_sequences or ()), *super().stop_strings()]

    def effort(self) -> str | None:
        own = self.output_config.effort if self.output_config else None
        return first_set(own, super().effort())

    def own_constraints(self) -> dict[str, Grammar | None]:
        formats = {
            "output_config.format": self.output_config.format if self.output_config else None,
            "output_format": self.output_format,
        }
        return {name: schema_grammar(each.json_schema) for name, each in formats.items() if each}
