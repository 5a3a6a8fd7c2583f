"""Translates messages, their parts and tools from OpenAI's format to protobuf."""

import json
import os
import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shoal._errors import InvalidRequestError
from shoal_proto import generation_pb2 as pb


def wire_part(part: Mapping[str, Any], is_result: bool) -> pb.ContentPart:
    """Only a path object names a file, so that no text from elsewhere can have one read."""
    match part:
        case {"type": "text" | "refusal" as kind}:
            return pb.ContentPart(text=_text("a part's text", part[kind]))
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return pb.ContentPart(image_url=url)
        case {"type": "image", "image": bytes(data)}:
            return pb.ContentPart(image=data)
        case {"type": "image", "image": os.PathLike() as path}:
            try:
                return pb.ContentPart(image=Path(path).read_bytes())
            except OSError as error:
                raise InvalidRequestError(f"cannot read {path}: {error.strerror}") from None
        case {"type": str(kind)} if is_result:  # refusing it would fail every later turn too
            note = f"[Content of type {kind!r} in this result could not be read.]"
            return pb.ContentPart(text=part.get("text") or note)
    raise InvalidRequestError(
        "a message's content may only have parts of type 'text', 'image_url' with its URL, and "
        "'image' with a file's bytes or its pathlib.Path"
    )


def image_part(source: str | bytes, folder: Path = Path()) -> dict[str, Any]:
    """The part for an image that the user gave as bytes, a URL, or a path from `folder`."""
    if isinstance(source, str) and re.match("(?i)https?://|data:", source):
        return {"type": "image_url", "image_url": source}
    return {"type": "image", "image": source if isinstance(source, bytes) else folder / source}


def wire_message(message: Mapping[str, Any]) -> pb.Message:
    calls = message.get("tool_calls") or ()
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    if refusal := message.get("refusal"):
        message = {**message, "content": message.get("content") or refusal}
    needs_content = not (calls or reasoning)
    content = message["content"] if needs_content else message.get("content")
    is_result = message["role"] == "tool"
    parts = [wire_part(part, is_result) for part in content] if isinstance(content, list) else []
    if isinstance(content, list) and all(part.HasField("text") for part in parts):
        separator = "\n" if is_result else ""  # as the server joins them
        content, parts = separator.join(part.text for part in parts), []
    elif parts:
        content = ""
    return pb.Message(
        parts=parts,
        role=message["role"],
        content=_text("a message's content", content) if needs_content else content or "",
        name=message.get("name") or "",
        tool_call_id=message.get("tool_call_id") or "",
        reasoning_content=reasoning if isinstance(reasoning, str) else "",
        tool_calls=[
            pb.ToolCall(
                id=call.get("id") or "",
                name=function_of(call)["name"],
                arguments=json_text(function_of(call)["arguments"]),
            )
            for call in calls
        ],
    )


def wire_tool(tool: Mapping[str, Any]) -> pb.Tool:
    function = function_of(tool)
    return pb.Tool(
        name=function["name"],
        description=function.get("description") or "",
        parameters=json_text(function.get("parameters") or ""),
        strict=bool(function.get("strict")),
    )


def function_of(item: Mapping[str, Any]) -> Any:
    """OpenAI wraps tools, calls and choices in {"function": ...}. The wrapper is optional here."""
    return item.get("function", item)


def _text(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidRequestError(f"{what} is {reprlib.repr(value)}: it must be text")
    return value


def json_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
