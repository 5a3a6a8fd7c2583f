"""The bodies of the /v1 routes, with TGI's additions to OpenAI's."""

import json
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from shoal_router.api.call import Call
from shoal_router.api.http.fields import Body, GrammarSpec, Integer, Items, SamplingFields
from shoal_router.chat import conversation
from shoal_router.errors import Refused, ToolError, shown
from shoal_router.request import SEED_RANGE, Request

MAX_CHOICES = 128


class StreamOptions(Body):
    include_usage: bool | None = None


class OpenAIRequest(SamplingFields):
    # Fields that would change the answer, with what to do in their place.
    _UNSUPPORTED: ClassVar[dict[str, str]] = {}

    model: str | None = Field(None, description="A LoRA adapter; anything else is the base model.")
    max_tokens: Integer | None = Field(None, ge=0, description="Unset: as many as fit.")
    n: int | None = Field(None, ge=1, le=MAX_CHOICES, description="Choices for each prompt.")
    seed: int | None = Field(None, ge=-SEED_RANGE // 2, lt=SEED_RANGE)
    response_format: GrammarSpec | None = None
    truncate: Integer | None = Field(None, description="The most prompt tokens to keep.")
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, body: object) -> object:
        for name, advice in cls._UNSUPPORTED.items():
            if isinstance(body, dict) and body.get(name):
                raise Refused(f"`{name}` is not supported: {advice}")
        return body

    def adapter(self, call: Call) -> str | None:
        return self.model if self.model in call.engine.info.adapters else None

    def request(self, call: Call) -> Request:
        """The engine's request. The route still has to set its prompt, and whether it samples."""
        parameters = self.processor_parameters()
        if parameters.get("top_k") == -1:  # how vLLM's clients say "off"
            parameters["top_k"] = 0
        return Request(
            id=call.id,
            prompt="",
            truncate=self.truncate,
            max_new_tokens=self.max_tokens,
            stop=self.stop_strings(),
            ignore_eos=bool(self.ignore_eos),
            seed=None if self.seed is None else self.seed % SEED_RANGE,
            parameters=parameters,
            logit_bias=self.bias_by_token(),
            grammar=self.response_format.grammar() if self.response_format else None,
            adapter_id=self.adapter(call),
            cache_salt=self.cache_salt or "",
        )


class _SuffixRefused(Refused):
    error_type = "suffix not supported"


class CompletionRequest(OpenAIRequest):
    prompt: str | Items[str] | Items[int] | Items[Items[int]] = Field(
        description="Text or token ids, or a list of either.", examples=["Once upon a time"]
    )
    echo: bool | None = Field(None, description="Put the prompt before the output.")
    logprobs: Integer | None = Field(None, description="List logprobs, and this many alternatives.")
    best_of: int | None = Field(None, ge=1, le=MAX_CHOICES, description="Keep the best `n`.")
    suffix: str | None = Field(None, description="Not supported.")

    @model_validator(mode="after")
    def _refuse_suffix(self) -> Self:
        if self.suffix:
            raise _SuffixRefused("`suffix` is not supported: put it in the prompt")
        return self

    def prompts(self) -> list[str | list[int]]:
        prompt: Any = self.prompt
        is_one = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
        return [prompt] if is_one else list(prompt)


class ContentPart(Body):
    type: str = Field(description="Only `text` is supported.")
    text: str = ""


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Body):
    id: str | int | None = None
    function: CalledFunction

    def call(self) -> conversation.ToolCall:
        arguments = self.function.arguments or {}
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        call_id = "" if self.id is None else str(self.id)
        return conversation.ToolCall(call_id, self.function.name, arguments)


class Message(Body):
    role: str = Field(examples=["user"])
    content: str | Items[ContentPart] | None = Field(None, examples=["What is a shoal?"])
    name: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None

    def message(self) -> conversation.Message:
        content = self.content
        if isinstance(content, list):
            if other := next((part.type for part in content if part.type != "text"), None):
                raise Refused(
                    f"a message has a part of type {shown(other)}: only `text` is supported"
                )
            content = "".join(part.text for part in content)
        if content is None and not self.tool_calls:
            if self.role != "assistant":
                raise Refused(f"a message with the role {shown(self.role)} has no `content`")
            content = ""
        return conversation.Message(
            role=self.role,
            content=content,
            name=self.name,
            tool_calls=[call.call() for call in self.tool_calls or ()],
            tool_call_id=self.tool_call_id,
            reasoning_content=self.reasoning_content,
        )


class Tool(Body):
    type: Literal["function"] = "function"
    function: dict[str, Any] = Field(description="`name`, `description`, `parameters`, `strict`.")

    def tool(self) -> conversation.Tool:
        if not isinstance(self.function.get("name"), str):
            raise ToolError("each tool needs a string as its `function.name`")
        renamed = {"arguments": "parameters"}  # TGI's other name for it
        given = {key: value for key, value in self.function.items() if value is not None}
        return conversation.Tool({renamed.get(key, key): value for key, value in given.items()})


class FunctionName(Body):
    name: str


class NamedToolChoice(Body):
    function: FunctionName


class ChatRequest(OpenAIRequest):
    _UNSUPPORTED: ClassVar[dict[str, str]] = {
        "functions": "use `tools`",
        "function_call": "use `tool_choice`",
        "audio": "Shoal generates text only",
        "web_search_options": "give the model a search tool in `tools`",
    }

    messages: Items[Message]
    max_completion_tokens: Integer | None = Field(None, ge=0, description="As `max_tokens`.")
    logprobs: bool | None = None
    top_logprobs: Integer | None = Field(None, description="Alternatives, with `logprobs`.")
    tools: Items[Tool] | None = None
    tool_choice: str | NamedToolChoice | None = Field(
        None, description="`auto` (the default), `none`, `required`, or a tool."
    )
    parallel_tool_calls: bool | None = None
    tool_prompt: str | None = Field(None, description="Replaces the instruction to call tools.")
    chat_template_kwargs: dict[str, Any] | None = Field(None, description="Template variables.")

    def chat(self) -> conversation.Chat:
        conversation.check_chat_size(len(self.messages), len(self.tools or ()))
        choice = self.tool_choice or "auto"
        return conversation.Chat(
            messages=[message.message() for message in self.messages],
            tools=[tool.tool() for tool in self.tools or ()],
            tool_choice=(
                choice if isinstance(choice, str) else conversation.NamedTool(choice.function.name)
            ),
            parallel_tool_calls=self.parallel_tool_calls,
            tool_prompt=self.tool_prompt,
            truncate=self.truncate,
            template_variables=self.chat_template_kwargs or {},
        )
