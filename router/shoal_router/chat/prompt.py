"""A chat's prompt, with the grammar and the parser of its reply."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from shoal_router.chat.conversation import Chat
from shoal_router.chat.formats import reasoning
from shoal_router.chat.formats.base import Contents, Format
from shoal_router.chat.grammar.rules import can_embed
from shoal_router.chat.rendering.template import ChatTemplate
from shoal_router.chat.reply.parser import Parser
from shoal_router.chat.reply.parts import Reply
from shoal_router.chat.reply.turn import Start, Turn
from shoal_router.chat.reply.watcher import Watcher
from shoal_router.chat.tools import CompiledTools, ToolUse
from shoal_router.request import Encode, Event, Grammar, ImageSpan, Request, Stops
from shoal_router.text.transcript import stops_apply


@dataclass(frozen=True)
class PromptText:
    text: str
    token_ids: list[int] | None  # None if it has not been tokenised yet
    images: Sequence[ImageSpan] = ()
    dropped_messages: int = 0


@dataclass(frozen=True, kw_only=True)
class ChatPrompt(PromptText):
    format: Format
    turn: Turn
    tools: CompiledTools
    # For a request with no grammar of its own. With no tools, it keeps the model from calling one.
    grammar: Grammar | None
    thinking_budget: int | None = None  # None also if the reply can have no reasoning

    @property
    def may_call(self) -> bool:
        """Whether the reply may have tool calls."""
        return bool(self.turn.tools)

    def apply(self, request: Request) -> Request:
        """The request's own grammar then constrains only the answer, after any reasoning."""
        return replace(
            request,
            prompt=self.token_ids or self.text,
            images=self.images,
            add_special_tokens=False,
            truncate=None,
            grammar=self._grammar_for(request),
            new_watcher=self._watcher_for(request),
        )

    def parser(self) -> Parser:
        """A new parser, for one choice."""
        return Parser(lambda reader: self.format.read(reader, self.turn), self.tools.rules.markers)

    def parse(self, events: Iterable[Event]) -> Reply:
        """Blocks, for a time that grows with the reply."""
        parser = self.parser()
        reply = Reply.join(part for event in events for part in parser.feed(event))
        return replace(reply, tokens=parser.take_answer_tokens())

    @property
    def _is_all_text(self) -> bool:
        return self.turn.start is Start.IN_ANSWER and not self.may_call

    def _watcher_for(self, request: Request) -> Callable[[Encode], Watcher] | None:
        has_stops = bool(request.stop or request.stop_token_ids)
        budget, limit = self.thinking_budget, request.max_new_tokens
        if budget is not None and limit is not None and budget >= limit:
            budget = None
        if self._is_all_text or (budget is None and not has_stops):
            return None
        applies = has_stops and stops_apply(request)
        stops = Stops(request.stop, request.keep_stop) if applies else None
        closings = self.format.reasoning_closings(self.turn)
        return lambda encode: Watcher(
            self.parser(), encode, stops=stops, budget=budget, closings=closings
        )

    def _grammar_for(self, request: Request) -> Grammar | None:
        answer = request.grammar
        if answer is None:
            # The engine refuses any grammar with these settings, and the client asked for none.
            decides_end = request.ignore_eos or request.parameters.get("min_new_tokens")
            return None if decides_end and not self.may_call else self.grammar
        if self._is_all_text or not can_embed(answer):
            return answer
        return _reply_grammar(self.format, self.turn, self.tools, answer)


def chat_prompt(
    chat: Chat,
    use: ToolUse | None,
    tools: CompiledTools,
    rendered: PromptText,
    template: ChatTemplate,
    *,
    has_grammars: bool,
) -> ChatPrompt:
    """Adds what is known about the reply. Blocks."""
    format_ = template.format
    turn = Turn(
        start=format_.find_start(template.reasoning_tags, rendered.text, chat.continued_text),
        reasoning_tags=template.reasoning_tags,
        tools=tools.shapes,
        must_call=bool(use and use.required),
        several_calls=bool(use and use.several),
        follows_calls=any(message.tool_calls for message in chat.messages),
    )
    # A model that is shown tools, or calls in its history, will call them even if it must not.
    knows_tools = bool(chat.tools) or turn.follows_calls
    is_constrained = use or (chat.tool_choice == "none" and knows_tools and has_grammars)
    may_reason = turn.start in (Start.BEFORE_REASONING, Start.IN_REASONING)
    return ChatPrompt(
        **vars(rendered),
        format=format_,
        turn=turn,
        tools=tools,
        grammar=_reply_grammar(format_, turn, tools, None) if is_constrained else None,
        thinking_budget=reasoning.budget(chat, template.variables(chat)) if may_reason else None,
    )


def _reply_grammar(
    format_: Format, turn: Turn, tools: CompiledTools, answer: Grammar | None
) -> Grammar:
    rules = tools.rules.copy()
    return rules.grammar(format_.reply_rule(rules, turn, Contents(tools.arguments, answer)))
