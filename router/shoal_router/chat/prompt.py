"""From a chat to the prompt and grammar of a request, and to the parser of its reply."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from shoal_router.chat.conversation import SYSTEM_ROLES, Chat
from shoal_router.chat.formats.base import Contents, Format
from shoal_router.chat.parser import Parser
from shoal_router.chat.parts import Reply
from shoal_router.chat.rules import can_embed
from shoal_router.chat.template import ChatTemplate
from shoal_router.chat.tools import CompiledTools, ToolUse, compile_tools, tool_use
from shoal_router.chat.turn import Start, Turn
from shoal_router.errors import Refused
from shoal_router.offload import OffloadedTask
from shoal_router.request import Event, Grammar, Request
from shoal_router.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class ChatPrompt:
    text: str
    token_ids: list[int] | None  # None if it has not been tokenised yet
    dropped_messages: int
    format: Format
    turn: Turn
    tools: CompiledTools
    # For a request with no grammar of its own. With no tools, it keeps the model from calling one.
    grammar: Grammar | None

    @property
    def may_call(self) -> bool:
        """Whether the reply may have tool calls."""
        return bool(self.turn.tools)

    def apply(self, request: Request) -> Request:
        """The request's own grammar comes to hold the answer, which follows any reasoning."""
        return replace(
            request,
            prompt=self.token_ids or self.text,
            add_special_tokens=False,
            truncate=None,
            grammar=self._grammar_for(request),
        )

    def parser(self) -> Parser:
        """A new parser, for one choice."""
        return Parser(self.format, self.tools.rules.markers, self.turn)

    def parse(self, events: Iterable[Event]) -> Reply:
        """Blocks, for a time that grows with the reply."""
        parser = self.parser()
        return Reply.join(part for event in events for part in parser.feed(event))

    def _grammar_for(self, request: Request) -> Grammar | None:
        answer = request.grammar
        if answer is None:
            # The engine refuses a grammar beside these, and the client has asked for none.
            decides_end = request.ignore_eos or request.parameters.get("min_new_tokens")
            return None if decides_end and not self.may_call else self.grammar
        is_whole_reply = self.turn.start is Start.IN_ANSWER and not self.may_call
        if is_whole_reply or not can_embed(answer):
            return answer
        return _reply_grammar(self.format, self.turn, self.tools, answer)


@dataclass(frozen=True)
class _Rendered:
    text: str
    token_ids: list[int] | None
    dropped_messages: int = 0


class PromptBuilder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        max_input_tokens: int,
        *,
        format_name: str | None = None,
        has_grammars: bool = True,
    ) -> None:
        self._tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer.pretrained, format_name)
        self._max_input_tokens = max_input_tokens
        self._has_grammars = has_grammars

    async def build(self, chat: Chat, task: OffloadedTask) -> ChatPrompt:
        use = tool_use(chat, self._template.format)
        if chat.truncate is None:
            return await task.run_on_thread(self._build_whole, chat, use)
        limit = self._max_input_tokens
        if not 1 <= chat.truncate <= limit:
            raise Refused(f"`truncate` is {chat.truncate}, and must be from 1 to {limit}")
        rendered = await self._truncated(chat, use, chat.truncate, task)
        return await task.run_on_thread(self._complete, chat, use, rendered)

    def _build_whole(self, chat: Chat, use: ToolUse | None) -> ChatPrompt:
        return self._complete(chat, use, _Rendered(*self._template.render(chat, use)))

    def _complete(self, chat: Chat, use: ToolUse | None, rendered: _Rendered) -> ChatPrompt:
        """Adds what is known about the reply. Blocks."""
        template, format_ = self._template, self._template.format
        tools = compile_tools(use.tools if use else (), format_, template.markers)
        turn = Turn(
            start=format_.find_start(template.reasoning_tags, rendered.text, chat.continued_text),
            reasoning_tags=template.reasoning_tags,
            tools=tools.shapes,
            must_call=bool(use and use.required),
            several_calls=bool(use and use.several),
        )
        # A model that sees calls in its history will imitate them, even with no tool in sight.
        must_not_call = chat.tool_choice == "none" and any(m.tool_calls for m in chat.messages)
        is_constrained = use or (must_not_call and self._has_grammars)
        return ChatPrompt(
            text=rendered.text,
            token_ids=rendered.token_ids,
            dropped_messages=rendered.dropped_messages,
            format=format_,
            turn=turn,
            tools=tools,
            grammar=_reply_grammar(format_, turn, tools, None) if is_constrained else None,
        )

    async def _truncated(
        self, chat: Chat, use: ToolUse | None, limit: int, task: OffloadedTask
    ) -> _Rendered:
        """Drops the fewest old turns that make the chat fit. A turn starts at a user message."""
        starts = [0, *(i for i, message in enumerate(chat.messages) if message.role == "user")]
        low, high = 0, len(starts) - 1
        best, length = await self._starting_at(chat, use, starts[high], task)
        if length > limit:
            if length > self._max_input_tokens:
                return best  # the engine refuses it, as any prompt that overfills the context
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
    ) -> tuple[_Rendered, int]:
        """The prompt without the turns before message `start`, and its length in tokens."""
        kept = [m for i, m in enumerate(chat.messages) if i >= start or m.role in SYSTEM_ROLES]
        shortened = replace(chat, messages=kept)
        text, ids = await task.run_on_thread(self._template.render, shortened, use)
        ids = ids or await self._tokenizer.encode(text, add_special_tokens=False)
        return _Rendered(text, ids, len(chat.messages) - len(kept)), len(ids)


def _reply_grammar(
    format_: Format, turn: Turn, tools: CompiledTools, answer: Grammar | None
) -> Grammar:
    rules = tools.rules.copy()
    return rules.grammar(format_.reply_rule(rules, turn, Contents(tools.arguments, answer)))
