"""A reply as a response's output items, and as the events that build them."""

import time
from collections.abc import Iterator
from itertools import count
from typing import Any, Literal

from typing_extensions import TypedDict

from shoal_router.api.core.call import Call
from shoal_router.api.openai.errors import openai_error
from shoal_router.api.openai.logprobs import TokenLogprob, token_logprob
from shoal_router.api.openai.responses.request import ResponsesRequest
from shoal_router.api.openai.responses.tools import CUSTOM_ARGUMENT
from shoal_router.api.shared.blocks import Block, BlockWriter, StreamEvent
from shoal_router.api.shared.chat import StartedChat
from shoal_router.chat.reply.parts import CallStart, End, Reasoning, Text
from shoal_router.errors import RequestError
from shoal_router.request import Finish, FinishReason

Item = dict[str, Any]


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class ResponseObject(TypedDict):
    """It also repeats the request's settings, such as `tools` and `instructions`."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    output: list[Item]
    usage: ResponseUsage | None
    incomplete_details: dict[str, str] | None
    error: dict[str, str] | None


class ResponseWriter(BlockWriter):
    def __init__(self, call: Call, body: ResponsesRequest, chat: StartedChat) -> None:
        super().__init__(body, chat.prompt)
        self._body = body
        self._call = call
        self._numbers = count()
        self._logprobs: list[TokenLogprob] = []  # of the open item
        self._response: ResponseObject = {
            "id": f"resp_{call.response_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": chat.choices.identity.name,
            "status": "in_progress",
            "output": [],
            "usage": None,
            "incomplete_details": None,
            "error": None,
        }

    def whole(self) -> dict[str, object]:
        return {**self._response, **self._body.settings}

    def start(self) -> Iterator[StreamEvent]:
        yield self._event("response.created", response=self.whole())
        yield self._event("response.in_progress", response=self.whole())

    def open(self, block: Block) -> Iterator[StreamEvent]:
        self._logprobs = []
        item = self._item(block, "in_progress")
        yield self._event("response.output_item.added", output_index=block.index, item=item)
        if not isinstance(block.opener, CallStart):
            yield self._in_item(block, "content_part.added", part=self._content(block))

    def add(self, block: Block, text: str) -> Iterator[StreamEvent]:
        if isinstance(block.opener, Text):
            logprobs = self._logprobs_of(text, is_first=len(block.pieces) == 1)
            self._logprobs += logprobs
            yield self._in_item(block, "output_text.delta", delta=text, logprobs=logprobs)
        elif isinstance(block.opener, Reasoning):
            yield self._in_item(block, "reasoning_text.delta", delta=text)
        elif not self._is_custom(block.opener):
            yield self._in_item(block, "function_call_arguments.delta", delta=text)

    def close(self, block: Block, complete: bool) -> Iterator[StreamEvent]:
        item = self._item(block, "completed" if complete else "incomplete")
        if item["type"] == "function_call":
            done = {"name": item["name"], "arguments": item["arguments"]}
            yield self._in_item(block, "function_call_arguments.done", **done)
        elif item["type"] == "custom_tool_call":
            yield self._in_item(block, "custom_tool_call_input.delta", delta=item["input"])
            yield self._in_item(block, "custom_tool_call_input.done", input=item["input"])
        else:
            [part] = item["content"]
            done = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield self._in_item(block, f"{part['type']}.done", **done)
            yield self._in_item(block, "content_part.done", part=part)
        self._response["output"].append(item)
        yield self._event("response.output_item.done", output_index=block.index, item=item)

    def end(self, end: End, finish: Finish) -> Iterator[StreamEvent]:
        response, complete = self._response, end.reason != FinishReason.LENGTH
        if not response["output"]:  # clients expect at least one item
            empty = Block(0, Text(""))
            yield from self.open(empty)
            yield from self.close(empty, complete)
        response["status"] = "completed" if complete else "incomplete"
        response["incomplete_details"] = None if complete else {"reason": "max_output_tokens"}
        response["usage"] = {
            "input_tokens": finish.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": finish.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": finish.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": end.reasoning_tokens},
            "total_tokens": finish.prompt_tokens + finish.generated_tokens,
        }
        yield self._event(f"response.{response['status']}", response=self.whole())

    def fail(self, error: RequestError) -> Iterator[StreamEvent]:
        """Clients watch for one event or the other. OpenAI's own raises at an `error` field."""
        body = openai_error(error)["error"]
        details = {"code": "server_error", "message": body["message"]}
        self._response["status"], self._response["error"] = "failed", details
        yield self._event("error", **details, param=None, error=body)
        yield self._event("response.failed", response=self.whole())

    def _event(self, kind: str, **fields: object) -> StreamEvent:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}

    def _in_item(self, block: Block, kind: str, **fields: object) -> StreamEvent:
        place: dict[str, object] = {"item_id": self._item_id(block), "output_index": block.index}
        if not isinstance(block.opener, CallStart):
            place["content_index"] = 0
        return self._event(f"response.{kind}", **place, **fields)

    def _item_id(self, block: Block) -> str:
        if isinstance(block.opener, CallStart):
            prefix = "ctc" if self._is_custom(block.opener) else "fc"
        else:
            prefix = "msg" if isinstance(block.opener, Text) else "rs"
        return f"{prefix}_{self._call.response_id}{block.index}"

    def _item(self, block: Block, status: str) -> Item:
        item = {"id": self._item_id(block), "status": status}
        if isinstance(block.opener, CallStart):
            return item | self._call_fields(block, block.opener)
        content = [] if status == "in_progress" else [self._content(block)]
        if isinstance(block.opener, Text):
            return {**item, "type": "message", "role": "assistant", "content": content}
        return {**item, "type": "reasoning", "summary": [], "content": content}

    def _content(self, block: Block) -> dict[str, object]:
        if isinstance(block.opener, Reasoning):
            return {"type": "reasoning_text", "text": block.text}
        logprobs = list(self._logprobs)
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _call_fields(self, block: Block, start: CallStart) -> Item:
        tool = self._body.offered.get(start.name)
        fields = {"call_id": start.id, "name": tool.name if tool else start.name}
        if tool and tool.namespace:
            fields["namespace"] = tool.namespace
        if self._is_custom(start):
            text = str(block.arguments(keep_cut_string=True).get(CUSTOM_ARGUMENT, ""))
            return {"type": "custom_tool_call", **fields, "input": text}
        return {"type": "function_call", **fields, "arguments": block.text}

    def _is_custom(self, start: CallStart) -> bool:
        tool = self._body.offered.get(start.name)
        return tool is not None and tool.is_custom

    def _logprobs_of(self, text: str, *, is_first: bool) -> list[TokenLogprob]:
        """Those of the tokens that brought this text, and not of a call before it."""
        if not self._body.lists_logprobs:
            return []
        tokens = [token for token in self._parser.take_answer_tokens() if not token.special]
        if is_first:
            start, covered = len(tokens), ""
            # A token with no text of its own is the start of the next one's character.
            while start and (text not in covered or not tokens[start - 1].text):
                start -= 1
                covered = tokens[start].text + covered
            tokens = tokens[start:]
        return [token_logprob(self._call.engine.tokenizer, token) for token in tokens]
