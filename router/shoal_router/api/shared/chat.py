"""Starts a chat, whichever /v1 API it came by."""

from dataclasses import replace
from typing import Any, Literal, NamedTuple

from pydantic import Field

from shoal_router.api.core.call import Call
from shoal_router.api.core.choices import Choices
from shoal_router.api.shared.generation_fields import GenerationFields
from shoal_router.api.shared.reasoning import ReasoningFields
from shoal_router.api.shared.turns import without_earlier_reasoning
from shoal_router.chat.conversation import Chat
from shoal_router.chat.prompt import ChatPrompt
from shoal_router.chat.rendering.history import tell_system

Verbosity = Literal["low", "medium", "high"]

# Only OpenAI's own models have a setting for it, so others are told in words.
_VERBOSITY_INSTRUCTIONS = {
    "low": "Keep your answers concise.",
    "high": "Give thorough, detailed answers.",
}


class ChatFields(ReasoningFields, GenerationFields):
    """What the three chat APIs have in common. Each adds its own form of messages and tools."""

    chat_template_kwargs: dict[str, Any] | None = Field(None, description="Template variables.")
    verbosity: Verbosity | None = Field(None, description="Adds a sentence to the system message.")

    def chat(self) -> Chat:
        """Raises Refused. Takes a time that grows with the body."""
        raise NotImplementedError

    def with_template_options(self, chat: Chat) -> Chat:
        messages = chat.messages
        if not self.keeps_earlier_reasoning:
            messages = without_earlier_reasoning(messages)
        if instruction := _VERBOSITY_INSTRUCTIONS.get(self.asked_verbosity() or ""):
            messages = tell_system(messages, instruction)
        return replace(
            chat,
            messages=messages,
            cache_salt=self.cache_salt or "",
            reasoning_effort=self.effort(),
            thinking=self.thinks(),
            thinking_budget=self.budget(),
            template_variables=self.chat_template_kwargs or {},
        )

    def asked_verbosity(self) -> Verbosity | None:
        return self.verbosity


class StartedChat(NamedTuple):
    prompt: ChatPrompt
    choices: Choices


async def chat_prompt(call: Call, body: ChatFields) -> ChatPrompt:
    body.named_model(call)  # refuses an unknown one, also on routes that generate nothing
    chat = await call.offload.run(body.chat)
    return await call.chat_prompt(replace(chat, truncate=body.prompt_limit(call)))


async def chat_token_ids(call: Call, body: ChatFields) -> list[int]:
    """The prompt's, even if they overfill the context."""
    prompt, encode = await chat_prompt(call, body), call.engine.tokenizer.encode
    return prompt.token_ids or await encode(prompt.text, add_special_tokens=False)


async def start_chat(call: Call, body: ChatFields, copies: int = 1) -> StartedChat:
    with call.admission.reserving_slot():
        prompt = await chat_prompt(call, body)
        request = await call.offload.run(lambda: prompt.apply(body.sampled_request(call)))
    return StartedChat(prompt, await Choices.start(call, request, copies))
