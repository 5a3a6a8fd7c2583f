"""The prompts and parameters that a caller may give, and their translation to protobuf.

Only types are checked here. The server checks ranges and limits.
"""

import difflib
import json
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Any, TypeAlias, Unpack

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    with_config,
)
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema
from typing_extensions import TypedDict

from shoal._errors import NOT_UNICODE, InvalidRequestError, refusing
from shoal._messages import function_of, json_text, wire_message, wire_tool
from shoal_proto import generation_pb2 as pb

# Text to continue, token ids to continue, or a conversation in OpenAI's message format.
Prompt: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, Any]]


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


_Count = Annotated[int, Field(ge=0, lt=2**32), BeforeValidator(_refuse_bool)]
_Seed = Annotated[int, Field(ge=0, lt=2**64), BeforeValidator(_refuse_bool)]
_Priority = Annotated[int, Field(ge=-(2**31), lt=2**31), BeforeValidator(_refuse_bool)]
_Window = Annotated[int, Field(ge=-1, lt=2**31), BeforeValidator(_refuse_bool)]
_Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_refuse_bool)]


@with_config(ConfigDict(extra="forbid"))
class Parameters(TypedDict, total=False):
    """The keyword arguments of every generating call. None means the same as leaving one out."""

    max_new_tokens: _Count | None
    min_new_tokens: _Count | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    truncate: _Count | None
    suffix: str | None

    do_sample: bool | None
    seed: _Seed | None
    temperature: _Real | None
    top_k: _Count | None
    top_p: _Real | None
    min_p: _Real | None
    typical_p: _Real | None
    repetition_penalty: _Real | None
    frequency_penalty: _Real | None
    presence_penalty: _Real | None
    repeat_last_n: _Window | None
    top_n_sigma: _Real | None
    xtc_probability: _Real | None
    xtc_threshold: _Real | None
    dry_multiplier: _Real | None
    dry_base: _Real | None
    dry_allowed_length: _Count | None
    dry_penalty_last_n: _Window | None
    dry_sequence_breakers: Sequence[str] | None
    logit_bias: Mapping[_Count, _Real] | None
    allowed_token_ids: Sequence[_Count] | None
    bad_words: Sequence[str] | None
    watermark: bool | None
    extra_parameters: Mapping[str, _Real] | None

    json_schema: Mapping[str, Any] | str | type[BaseModel] | None
    strict: bool | None
    json_object: bool | None
    regex: str | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    tool_prompt: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    reasoning_effort: str | None
    thinking: bool | None
    thinking_token_budget: _Count | None

    details: bool | None
    top_n_tokens: _Count | None
    prompt_logprobs: bool | None
    return_token_ids: bool | None

    adapter_id: str | None
    cache_salt: str | None
    priority: _Priority | None


class Request:
    """An item for `generate_many` whose own model and parameters override the call's."""

    def __init__(
        self, prompt: Prompt, *, model: str | None = None, **parameters: Unpack[Parameters]
    ) -> None:
        self.prompt = prompt
        self.model = model
        self.parameters = parameters

    def __repr__(self) -> str:
        model = f"model={self.model!r}, " if self.model else ""
        return f"Request({self.prompt!r}, {model}**{self.parameters!r})"


GRAMMARS = ("json_schema", "json_object", "regex")
_CHAT_OPTIONS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "tool_prompt",
    "chat_template_kwargs",
    "thinking_token_budget",
    "reasoning_effort",
    "thinking",
)
# TGI's and OpenAI's names for parameters, which a row of `shoal batch` may use.
ALIASES = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "stop_sequences": "stop",
    "logprobs": "details",
    "top_logprobs": "top_n_tokens",
    "decoder_input_details": "prompt_logprobs",
}
# The parameter to suggest for each name that other APIs use.
_SYNONYMS = ALIASES | {
    "max_output_tokens": "max_new_tokens",
    "max_length": "max_new_tokens",
    "stop_strings": "stop",
    "response_format": "json_schema",
    "response_model": "json_schema",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "thinking_budget": "thinking_token_budget",
    "reasoning_budget": "thinking_token_budget",
    "budget_tokens": "thinking_token_budget",
    "model": "adapter_id",
}
_PARAMETERS = TypeAdapter(Parameters)


def check_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters that are set, each converted to its declared type."""
    try:
        checked = _PARAMETERS.validate_python(parameters)
    except ValidationError as error:
        first = error.errors()[0]
        name = first["loc"][0]
        if first["type"] == "extra_forbidden":
            raise _not_a_parameter(str(name)) from None
        reason = first["msg"].removeprefix("Input ").removeprefix("Value error, ")
        raise InvalidRequestError(f"{name} is {reprlib.repr(first['input'])}: {reason}") from None
    return {name: value for name, value in checked.items() if value is not None}


def _not_a_parameter(name: str) -> InvalidRequestError:
    known = list(Parameters.__annotations__)
    if close := difflib.get_close_matches(name, [*known, *_SYNONYMS], n=1, cutoff=0.75):
        advice = f"Did you mean {_SYNONYMS.get(close[0], close[0])!r}?"
    else:
        advice = f"These are: {', '.join(known)}"
    return InvalidRequestError(f"{name!r} is not a parameter. {advice}")


def as_conversation(messages: Sequence[Mapping[str, Any]]) -> Prompt:
    if isinstance(messages, str):
        raise InvalidRequestError('chat takes messages, like [{"role": "user", "content": "Hi"}]')
    return messages


def to_wire(prompt: Prompt, parameters: Mapping[str, Any]) -> pb.GenerateRequest:
    fields = check_parameters(parameters)
    for_chat = {name: fields.pop(name) for name in _CHAT_OPTIONS if name in fields}
    try:
        request = _with_prompt(prompt)
        request.suffix = fields.pop("suffix", "")
        request.parameters.CopyFrom(wire_parameters(fields))
        if request.HasField("chat"):
            request.chat.MergeFrom(_chat_options(for_chat))
        elif given := [name for name, value in for_chat.items() if value]:
            raise InvalidRequestError(f"{given[0]} needs a list of messages, not a plain prompt")
    except InvalidRequestError:
        raise
    except UnicodeError:
        raise InvalidRequestError(NOT_UNICODE) from None
    except KeyError as error:
        raise InvalidRequestError(f"a message or a tool has no {error} field") from None
    except (TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InvalidRequestError(
            f"a message, tool, schema or token id is malformed: {error}"
        ) from None
    return request


def tokenize_request(prompt: Prompt, parameters: Mapping[str, Any]) -> pb.TokenizeRequest:
    if unused := check_parameters(parameters).keys() - _CHAT_OPTIONS:
        taken = ", ".join(_CHAT_OPTIONS)
        raise InvalidRequestError(f"tokenize does not take {min(unused)}. It takes {taken}")
    request = to_wire(prompt, parameters)
    if request.HasField("token_ids"):
        raise InvalidRequestError("tokenize takes a string or messages, and these are token ids")
    if request.HasField("chat"):
        return pb.TokenizeRequest(chat=request.chat)
    return pb.TokenizeRequest(prompt=request.prompt)


def detokenize_request(token_ids: Iterable[int]) -> pb.DetokenizeRequest:
    with refusing("detokenize takes a list of token ids"):
        if isinstance(token_ids, str | bytes):
            raise TypeError("this is text")
        return pb.DetokenizeRequest(token_ids=list(token_ids))


def reset_request(cache_salt: str | None) -> pb.ResetPrefixCacheRequest:
    with refusing("cache_salt must be text"):
        return pb.ResetPrefixCacheRequest(cache_salt=cache_salt or "")


def openai_request(
    route: str, body: Mapping[str, Any], defaults: Mapping[str, Any]
) -> pb.OpenAIRequest:
    """The body of an OpenAI route, with parameters for what it leaves unset."""
    checked = check_parameters(defaults)
    text = json.dumps(body, ensure_ascii=False, separators=(",", ":"), default=str)
    return pb.OpenAIRequest(
        route=route,
        # A lone surrogate becomes a JSON escape, for the server to report as it does over HTTP.
        body=text.encode(errors="backslashreplace").decode(),
        defaults=wire_parameters({k: v for k, v in checked.items() if k not in _CHAT_OPTIONS}),
        default_reasoning_effort=checked.get("reasoning_effort", ""),
        default_thinking=checked.get("thinking"),
        default_thinking_token_budget=checked.get("thinking_token_budget"),
    )


def _with_prompt(prompt: Any) -> pb.GenerateRequest:
    if isinstance(prompt, str):
        return pb.GenerateRequest(prompt=prompt)
    if isinstance(prompt, Sequence) and not isinstance(prompt, bytes) and prompt:
        if all(isinstance(item, Mapping) for item in prompt):
            return pb.GenerateRequest(chat=pb.Chat(messages=map(wire_message, prompt)))
        if all(isinstance(item, int) for item in prompt):
            return pb.GenerateRequest(token_ids=pb.TokenIds(ids=prompt))
    raise InvalidRequestError(
        f"the prompt is {reprlib.repr(prompt)}: it must be one string, a list of token ids "
        "or a list of messages"
    )


def wire_parameters(checked: Mapping[str, Any]) -> pb.Parameters:
    """Translates parameters that `check_parameters` returned, other than a chat's options."""
    fields = dict(checked)
    if not fields.get("json_object"):
        fields.pop("json_object", None)
    if len(grammars := [name for name in GRAMMARS if name in fields]) > 1:
        raise InvalidRequestError(f"{' and '.join(grammars)} are both set: choose one")
    if isinstance(fields.get("json_schema"), type):
        fields["json_schema"] = _schema_of(fields["json_schema"])
    elif "json_schema" in fields:
        fields["json_schema"] = json_text(fields["json_schema"])
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    return pb.Parameters(**fields)


class _ClosedSchema(GenerateJsonSchema):
    """Rules out the keys that a class would ignore, which a model may otherwise add without end."""

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        generated = super().model_schema(schema)
        if "properties" in generated:
            generated.setdefault("additionalProperties", False)
        return generated


@lru_cache(maxsize=64)
def _schema_of(model: type[BaseModel]) -> str:
    return json_text(model.model_json_schema(schema_generator=_ClosedSchema))


def _chat_options(options: dict[str, Any]) -> pb.Chat:
    options = options | {"tools": map(wire_tool, options.get("tools", ()))}
    if isinstance(choice := options.get("tool_choice"), Mapping):
        options["tool_choice"] = function_of(choice)["name"]
    if "chat_template_kwargs" in options:
        options["chat_template_kwargs"] = json_text(options["chat_template_kwargs"])
    return pb.Chat(**options)
