"""Measures a request's prompt, and applies its `context_management`."""

from typing import NamedTuple

from shoal_router.api.anthropic.edits import ClearThinking, ClearToolUses, InputTokens
from shoal_router.api.anthropic.request import MessagesRequest
from shoal_router.api.core.call import Call
from shoal_router.api.shared.chat import chat_token_ids
from shoal_router.errors import InputTooLong

AppliedEdit = dict[str, str | int]


class Managed(NamedTuple):
    body: MessagesRequest  # with its messages edited
    applied_edits: list[AppliedEdit]
    cleared_tokens: int


async def prompt_length(call: Call, body: MessagesRequest) -> int:
    return len(await chat_token_ids(call, body))


async def manage_context(call: Call, body: MessagesRequest) -> Managed:
    """Tokenises nothing unless an edit has something to clear."""
    applied: list[AppliedEdit] = []
    length, cleared_tokens = None, 0
    for edit in body.context_management.edits if body.context_management else ():
        messages, cleared = await call.offload.run(edit.apply, body.messages)
        if not cleared:
            continue
        length = length or await _whole_length(call, body)
        trigger = edit.trigger if isinstance(edit, ClearToolUses) else None
        if isinstance(trigger, InputTokens) and length <= trigger.value:
            continue
        edited = body.model_copy(update={"messages": messages})
        saved = length - await _whole_length(call, edited)
        minimum = edit.clear_at_least if isinstance(edit, ClearToolUses) else None
        if minimum and saved < minimum.value:
            continue
        unit = "cleared_thinking_turns" if isinstance(edit, ClearThinking) else "cleared_tool_uses"
        applied.append({"type": edit.type, unit: cleared, "cleared_input_tokens": max(saved, 0)})
        body, length, cleared_tokens = edited, length - saved, cleared_tokens + saved
    return Managed(body, applied, cleared_tokens)


async def _whole_length(call: Call, body: MessagesRequest) -> int:
    """Before any truncation. Of a prompt whose images do not fit, as much as was counted."""
    whole = body.model_copy(update={"truncate": None, "truncate_prompt_tokens": None})
    try:
        return await prompt_length(call, whole)
    except InputTooLong as error:
        return error.tokens
