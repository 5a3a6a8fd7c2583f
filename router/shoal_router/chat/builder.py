"""From a chat to its prompt: rendered, tokenised with its images, and truncated to fit."""

from collections.abc import Awaitable, Callable, Container, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from shoal_router.chat.content import Image, replace_images
from shoal_router.chat.conversation import SYSTEM_ROLES, Chat, all_images
from shoal_router.chat.infill.formats import find_format
from shoal_router.chat.infill.prompt import Infiller
from shoal_router.chat.prompt import ChatPrompt, PromptText, chat_prompt
from shoal_router.chat.rendering.template import ChatTemplate
from shoal_router.chat.tools import ToolCompiler, ToolUse, tool_use
from shoal_router.errors import InputTooLong, Refused, TooManyImages
from shoal_router.images.reader import ImageReader, UnreadableImage
from shoal_router.offload import OffloadedTask
from shoal_router.text.control_tokens import unquote
from shoal_router.text.tokenizer import Tokenizer

_NO_VISION = "[An image, which this model cannot see.]"
_UNREADABLE = "[An image that could not be read.]"


class PromptBuilder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        max_input_tokens: int,
        *,
        format_name: str | None = None,
        default_variables: Mapping[str, Any] | None = None,
        has_grammars: bool = True,
    ) -> None:
        self._tokenizer = tokenizer
        self.template = ChatTemplate(tokenizer.pretrained, format_name, default_variables)
        self._tools = ToolCompiler(self.template.format, self.template.markers)
        infill_format = find_format(tokenizer.pretrained)
        self.infiller = Infiller(tokenizer, infill_format) if infill_format else None
        self._max_input_tokens = max_input_tokens
        self._has_grammars = has_grammars

    async def build(
        self, chat: Chat, task: OffloadedTask, new_reader: Callable[[], ImageReader] | None = None
    ) -> ChatPrompt:
        use = tool_use(chat, self.template.format)
        if use is None and not self._has_grammars:
            chat = replace(chat, tools=())  # nothing else could keep the model from calling them
        reader = None
        if new_reader and (images := await task.run(all_images, chat.messages)):
            try:
                reader = new_reader()
            except Refused:
                chat = await task.run(_without_result_images, chat, set(images), _NO_VISION)
                if await task.run(all_images, chat.messages):
                    raise
        if chat.truncate is None and reader is None:
            return await self._build_untokenised(chat, use, task)
        tokenise = partial(self._tokenised, task=task, reader=reader)
        limit = self._max_input_tokens
        if chat.truncate is None:
            rendered = await tokenise(chat)
        elif 1 <= chat.truncate <= limit:
            rendered = await self._truncated(chat, chat.truncate, tokenise)
        else:
            raise Refused(f"`truncate` is {chat.truncate}, and must be from 1 to {limit}")
        return await task.run_on_thread(self._complete, chat, use, rendered)

    async def _build_untokenised(
        self, chat: Chat, use: ToolUse | None, task: OffloadedTask
    ) -> ChatPrompt:
        """Leaves tokenising to the engine, which gives up early on a prompt far too long."""

        def build() -> tuple[ChatPrompt, str]:
            quoted, _ = self.template.render(chat)
            return self._complete(chat, use, PromptText(unquote(quoted), None)), quoted

        prompt, quoted = await task.run_on_thread(build)
        if len(quoted) == len(prompt.text):
            return prompt
        ids = await self._tokenizer.encode_chat(quoted, self.template.quoter.encoder)
        return replace(prompt, token_ids=ids)

    def _complete(self, chat: Chat, use: ToolUse | None, rendered: PromptText) -> ChatPrompt:
        tools = self._tools.compile(use.tools if use else (), chat.cache_salt)
        return chat_prompt(
            chat, use, tools, rendered, self.template, has_grammars=self._has_grammars
        )

    async def _truncated(
        self, chat: Chat, limit: int, tokenise: Callable[[Chat], Awaitable[PromptText]]
    ) -> PromptText:
        """Drops the fewest old turns that make the chat fit. A turn starts at a user message."""
        starts = [0, *(i for i, message in enumerate(chat.messages) if message.role == "user")]
        low, high = 0, len(starts) - 1

        async def starting_at(start: int) -> PromptText:
            kept = [m for i, m in enumerate(chat.messages) if i >= start or m.role in SYSTEM_ROLES]
            rendered = await tokenise(replace(chat, messages=kept))
            return replace(rendered, dropped_messages=len(chat.messages) - len(kept))

        if chat.keeps_last_turn:  # then it is set on every chat, and most fit
            with suppress(InputTooLong, TooManyImages):
                if len((whole := await tokenise(chat)).token_ids or ()) <= limit:
                    return whole
        best = await starting_at(starts[high])
        if (length := len(best.token_ids or ())) > limit:
            if chat.keeps_last_turn or length > self._max_input_tokens:
                return best  # the engine refuses any prompt that overfills the context
            raise Refused(
                f"`truncate` is {limit}, but the system message and the last turn alone "
                f"have {length} tokens"
            )
        while low < high:
            middle = (low + high) // 2
            with suppress(InputTooLong, TooManyImages):
                if len((prompt := await starting_at(starts[middle])).token_ids or ()) <= limit:
                    best, high = prompt, middle
                    continue
            low = middle + 1
        return best

    async def _tokenised(
        self, chat: Chat, *, task: OffloadedTask, reader: ImageReader | None
    ) -> PromptText:
        placeholder, encoder = reader.placeholder if reader else "", self.template.quoter.encoder
        while True:
            text, images = await task.run_on_thread(self.template.render, chat, placeholder)
            if not (reader and images):
                return PromptText(unquote(text), await self._tokenizer.encode_chat(text, encoder))
            try:
                ids, spans = await reader.prompt(text, [x.source for x in images], quoted=encoder)
            except UnreadableImage as error:
                image = Image(error.source)
                chat = await task.run(_without_result_images, chat, {image}, _UNREADABLE)
                if image in await task.run(all_images, chat.messages):
                    raise
            else:
                return PromptText(unquote(text), ids, images=spans)


def _without_result_images(chat: Chat, images: Container[Image], note: str) -> Chat:
    """An agent cannot take a result back, so refusing it would end the conversation for good."""
    messages = [
        replace(m, content=replace_images(m.content, images, note))
        if m.role == "tool" and m.content
        else m
        for m in chat.messages
    ]
    return replace(chat, messages=messages)
