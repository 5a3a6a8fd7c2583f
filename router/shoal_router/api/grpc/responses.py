"""From the engine's events to gRPC messages."""

from collections.abc import Sequence

from shoal_proto import generation_pb2 as pb
from shoal_router.api.answer import Answer
from shoal_router.chat.prompt import ChatPrompt
from shoal_router.chat.reply import ReplyParser
from shoal_router.request import Event, Finish, FinishReason, Token

_REASONS = {
    FinishReason.LENGTH: pb.FINISH_REASON_LENGTH,
    FinishReason.EOS_TOKEN: pb.FINISH_REASON_EOS_TOKEN,
    FinishReason.STOP_SEQUENCE: pb.FINISH_REASON_STOP_SEQUENCE,
}


class Responder:
    """For one generation. In a chat, tool calls are taken out of the text and listed at the end."""

    def __init__(self, prompt: ChatPrompt | None) -> None:
        self._reply = prompt.reply_parser() if prompt else ReplyParser(None)
        self._dropped_messages = prompt.dropped_messages if prompt else 0
        self._prefill: Sequence[Token] = ()

    def piece(self, event: Event) -> pb.GenerateStreamResponse:
        self._prefill = self._prefill or event.prefill
        return pb.GenerateStreamResponse(
            text=self._reply.feed(event.text, last=event.finish is not None).text,
            token=_token(event.token) if event.token else None,
            response=self._response(event.finish, self._prefill, ()) if event.finish else None,
        )

    def whole(self, answer: Answer, *, with_tokens: bool) -> pb.GenerateResponse:
        self._reply.feed(answer.text, last=True)
        return self._response(answer.finish, answer.prefill, answer.tokens if with_tokens else ())

    def _response(
        self, finish: Finish, prefill: Sequence[Token], tokens: Sequence[Token]
    ) -> pb.GenerateResponse:
        called = self._reply.ends_in_calls(finish.reason)
        return pb.GenerateResponse(
            text=self._reply.text,
            finish_reason=pb.FINISH_REASON_TOOL_CALLS if called else _REASONS[finish.reason],
            prompt_tokens=finish.prompt_tokens,
            generated_tokens=finish.generated_tokens,
            cached_tokens=finish.cached_tokens,
            seed=finish.seed,
            tokens=map(_token, tokens),
            prefill=map(_token, prefill),
            tool_calls=[
                pb.ToolCall(id=call.id, name=call.name, arguments=call.arguments)
                for call in self._reply.calls
            ],
            dropped_messages=self._dropped_messages,
        )


def _token(token: Token) -> pb.Token:
    return pb.Token(
        id=token.id,
        text=token.text,
        logprob=token.logprob,
        special=token.special,
        top_tokens=map(_token, token.top) if token.top else None,
    )
