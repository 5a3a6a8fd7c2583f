"""From a chat to the prompt and grammar of a request."""

import asyncio
from dataclasses import dataclass, replace

from shoal_router.api.call import Call
from shoal_router.api.errors import Refused, ToolError
from shoal_router.chat.conversation import Chat
from shoal_router.chat.reply import ReplyParser
from shoal_router.chat.tools import ToolUse, tool_use
from shoal_router.request import Request

_ALWAYS_KEPT = ("system", "developer")


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    token_ids: list[int] | None  # None if it has not been tokenised yet
    tool_use: ToolUse | None
    dropped_messages: int = 0

    def apply(self, request: Request) -> Request:
        grammar = request.grammar
        if self.tool_use:
            if grammar:
                raise ToolError(
                    "tools and a response format cannot both constrain the reply: "
                    "leave one out, or set `tool_choice` to none"
                )
            grammar = self.tool_use.grammar()
        return replace(
            request,
            prompt=self.token_ids or self.text,
            add_special_tokens=False,
            truncate=None,
            grammar=grammar,
        )

    def reply_parser(self) -> ReplyParser:
        return ReplyParser(self.tool_use)


async def chat_prompt(call: Call, chat: Chat) -> ChatPrompt:
    use = tool_use(chat, call.template.tags)
    if chat.truncate is None:
        text, token_ids = await asyncio.to_thread(call.template.render, chat, use)
        return ChatPrompt(text, token_ids, use)
    limit = call.engine.info.max_input_tokens
    if not 1 <= chat.truncate <= limit:
        raise Refused(f"`truncate` is {chat.truncate}, and must be from 1 to {limit}")
    return await _truncated(call, chat, use, chat.truncate)


async def _truncated(call: Call, chat: Chat, use: ToolUse | None, limit: int) -> ChatPrompt:
    """Drops as few of the oldest turns as will do. A turn starts at a user message."""

    async def starting_at(start: int) -> tuple[ChatPrompt, int]:
        kept = [m for i, m in enumerate(chat.messages) if i >= start or m.role in _ALWAYS_KEPT]
        text, ids = await asyncio.to_thread(call.template.render, replace(chat, messages=kept), use)
        ids = ids or await call.engine.tokenizer.encode(text, add_special_tokens=False)
        return ChatPrompt(text, ids, use, len(chat.messages) - len(kept)), len(ids)

    starts = [0, *(i for i, message in enumerate(chat.messages) if message.role == "user")]
    low, high = 0, len(starts) - 1
    best, length = await starting_at(starts[high])
    if length > limit:
        raise Refused(
            f"`truncate` is {limit}, but the system message and the last turn alone "
            f"have {length} tokens"
        )
    while low < high:
        middle = (low + high) // 2
        prompt, length = await starting_at(starts[middle])
        if length <= limit:
            best, high = prompt, middle
        else:
            low = middle + 1
    return best
