"""From a chat to the prompt and grammar of a request."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from shoal_router.chat.conversation import Chat
from shoal_router.chat.parser import Parser
from shoal_router.chat.parts import Reply
from shoal_router.chat.reply import ReplyParser
from shoal_router.chat.template import ChatTemplate
from shoal_router.chat.tools import ToolUse, tool_use
from shoal_router.errors import Refused, ToolError
from shoal_router.offload import OffloadedTask
from shoal_router.request import Event, Request
from shoal_router.text.tokenizer import Tokenizer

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

    @property
    def may_call(self) -> bool:
        """Whether the reply may have tool calls."""
        return self.tool_use is not None

    def parser(self) -> Parser:
        """A new parser, for one choice."""
        return Parser(self.tool_use)

    def parse(self, events: Iterable[Event]) -> Reply:
        """Blocks, for a time that grows with the reply."""
        parser = self.parser()
        return Reply.join(part for event in events for part in parser.feed(event))

    def reply_parser(self) -> ReplyParser:
        return ReplyParser(self.tool_use)


class PromptBuilder:
    def __init__(self, tokenizer: Tokenizer, max_input_tokens: int) -> None:
        self._tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer.pretrained)
        self._max_input_tokens = max_input_tokens

    async def build(self, chat: Chat, task: OffloadedTask) -> ChatPrompt:
        use = tool_use(chat, self._template.tags)
        if chat.truncate is None:
            text, token_ids = await task.run_on_thread(self._template.render, chat, use)
            return ChatPrompt(text, token_ids, use)
        limit = self._max_input_tokens
        if not 1 <= chat.truncate <= limit:
            raise Refused(f"`truncate` is {chat.truncate}, and must be from 1 to {limit}")
        return await self._truncated(chat, use, chat.truncate, task)

    async def _truncated(
        self, chat: Chat, use: ToolUse | None, limit: int, task: OffloadedTask
    ) -> ChatPrompt:
        """Drops the fewest old turns that make the chat fit. A turn starts at a user message."""
        starts = [0, *(i for i, message in enumerate(chat.messages) if message.role == "user")]
        low, high = 0, len(starts) - 1
        best, length = await self._starting_at(chat, use, starts[high], task)
        if length > limit:
            raise Refused(
                f"`truncate` is {limit}, but the system message and the last turn alone "
                f"have {length} tokens"
            )
        while low < high:
            middle = (low + high) // 2
            prompt, length = await self._starting_at(chat, use, starts[middle], task)
            if length <= limit:
                best, high = prompt, middle
            else:
                low = middle + 1
        return best

    async def _starting_at(
        self, chat: Chat, use: ToolUse | None, start: int, task: OffloadedTask
    ) -> tuple[ChatPrompt, int]:
        """The prompt without the turns before message `start`, and its length in tokens."""
        kept = [m for i, m in enumerate(chat.messages) if i >= start or m.role in _ALWAYS_KEPT]
        shortened = replace(chat, messages=kept)
        text, ids = await task.run_on_thread(self._template.render, shortened, use)
        ids = ids or await self._tokenizer.encode(text, add_special_tokens=False)
        return ChatPrompt(text, ids, use, len(chat.messages) - len(kept)), len(ids)
