"""The types that calls return, and their translation from protobuf."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

from shoal_proto import generation_pb2 as pb


@dataclass(frozen=True, slots=True, kw_only=True)
class Token:
    id: int
    text: str
    logprob: float | None  # None for a prompt's first token
    special: bool
    top_tokens: tuple["Token", ...]  # filled only if `top_n_tokens` is set


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True, slots=True, kw_only=True)
class Response:
    text: str
    finish_reason: str  # "length", "eos_token", "stop_sequence" or "tool_calls"
    prompt_tokens: int
    generated_tokens: int
    cached_tokens: int  # prompt tokens that came from the prefix cache
    seed: int | None  # pass it again to repeat a sampled answer; None when greedy
    tokens: tuple[Token, ...]  # filled only if `details` is set
    prefill: tuple[Token, ...]  # the prompt's tokens, only if `prompt_logprobs` is set
    tool_calls: tuple[ToolCall, ...]
    dropped_messages: int  # how many of the oldest messages `truncate` removed

    @property
    def message(self) -> dict[str, Any]:
        """This answer as a chat message, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in self.tool_calls
            ]
        return message


@dataclass(frozen=True, slots=True, kw_only=True)
class Chunk:
    text: str  # joining the text of all chunks gives the response's text
    token: Token | None
    response: Response | None  # on the last chunk only


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerInfo:
    version: str
    model_id: str
    model_sha: str
    dtype: str
    quantize: str
    device: str
    backend: str
    num_shards: int
    adapters: tuple[str, ...]
    max_concurrent_requests: int
    max_input_tokens: int
    max_total_tokens: int
    max_batch_prefill_tokens: int
    max_batch_total_tokens: int
    max_client_batch_size: int
    max_stop_sequences: int
    max_top_n_tokens: int


def to_response(message: pb.GenerateResponse) -> Response:
    # A newer server may send a finish reason that this client does not know.
    known = message.finish_reason in pb.FinishReason.values()
    reason = pb.FinishReason.Name(message.finish_reason) if known else "unspecified"
    return Response(
        text=message.text,
        finish_reason=reason.removeprefix("FINISH_REASON_").lower(),
        prompt_tokens=message.prompt_tokens,
        generated_tokens=message.generated_tokens,
        cached_tokens=message.cached_tokens,
        seed=message.seed if message.HasField("seed") else None,
        tokens=_tokens(message.tokens),
        prefill=_tokens(message.prefill),
        tool_calls=tuple(
            ToolCall(id=call.id, name=call.name, arguments=call.arguments)
            for call in message.tool_calls
        ),
        dropped_messages=message.dropped_messages,
    )


def to_chunk(message: pb.GenerateStreamResponse) -> Chunk:
    return Chunk(
        text=message.text,
        token=_token(message.token) if message.HasField("token") else None,
        response=to_response(message.response) if message.HasField("response") else None,
    )


def to_info(message: pb.InfoResponse) -> ServerInfo:
    values = {field.name: getattr(message, field.name) for field in fields(ServerInfo)}
    values["adapters"] = tuple(message.adapters)
    return ServerInfo(**values)


def _token(message: pb.Token) -> Token:
    return Token(
        id=message.id,
        text=message.text,
        logprob=message.logprob if message.HasField("logprob") else None,
        special=message.special,
        top_tokens=_tokens(message.top_tokens),
    )


def _tokens(messages: Iterable[pb.Token]) -> tuple[Token, ...]:
    return tuple(map(_token, messages))
