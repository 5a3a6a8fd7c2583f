"""`shoal generate` and `shoal chat`: answers streamed to the terminal."""

import contextlib
import io
import re
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from shoal_launcher.commands import standard_input
from shoal_launcher.commands.client_options import (
    Remote,
    chat_option,
    chosen_model,
    model_option,
    remote_options,
    system_option,
)
from shoal_launcher.commands.generation_options import asks_for_reasoning, generation_options
from shoal_launcher.commands.terminal import note, printable
from shoal_launcher.settings.repeats import StrictCommand

if TYPE_CHECKING:
    from shoal import Client, Prompt, Response

_CHAT_HELP = (
    "Alt-Enter, or \\ and Enter, starts a new line. Ctrl-C stops an answer.\n"
    "/system TEXT sets the system message, /clear forgets the conversation, and /exit leaves."
)


@click.command(cls=StrictCommand)
@click.argument("prompt", required=False)
@click.argument("dash", metavar="[-]", required=False)
@click.option(
    "--image",
    "images",
    metavar="FILE|URL",
    multiple=True,
    help="Show the model this image before the prompt. Repeatable. Implies a chat.",
)
@chat_option
@system_option
@model_option
@remote_options
@generation_options(max_new_tokens=256)
def generate(
    prompt: str | None,
    dash: str | None,
    images: tuple[str, ...],
    as_chat: bool,
    system: str | None,
    remote: Remote,
    parameters: dict[str, Any],
) -> None:
    """Stream the answer to one prompt.

    The model continues PROMPT as it stands, unless --chat is given. Text on standard input goes
    before PROMPT, or is the whole prompt if there is none. A pipe is read to its end, however
    long that takes. With -, standard input must have text.
    """
    from shoal._messages import image_part

    prompt = _with_standard_input(prompt, dash)
    is_chat = as_chat or bool(system or images) or asks_for_reasoning(parameters)
    parts = [*map(image_part, images), {"type": "text", "text": prompt}]
    messages: list[dict[str, Any]] = [*_system_messages(system), {"role": "user", "content": parts}]
    answer = _Answer()
    with remote.connect() as client:
        if remote.model:
            chosen_model(client, remote.model)
        answer.stream(client, messages if is_chat else prompt, parameters)
    ended = answer.response is not None and answer.response.finish_reason == "eos_token"
    if ended and not is_chat and not answer.text.strip():
        note("[The model ended the text at once. To ask an instruction model, add --chat.]")


def _with_standard_input(prompt: str | None, dash: str | None) -> str:
    if dash not in (None, "-"):
        raise click.UsageError(f"got an extra argument ({dash}): put the whole prompt in quotes")
    if prompt is None and standard_input.is_terminal():
        raise click.UsageError('give a prompt, as in: shoal generate "Once upon a time"')
    if prompt is None or prompt == "-":
        return standard_input.whole_text()
    if dash:
        if not (piped := standard_input.whole_text()):
            raise click.ClickException("standard input is empty, and - asks for its text")
    elif piped := standard_input.text_beside_a_prompt():
        # The text may have been meant for a loop around this command.
        note("[Standard input goes before the prompt. To leave it unread, add </dev/null.]")
    return f"{piped}\n\n{prompt}" if piped else prompt


@click.command(cls=StrictCommand)
@system_option
@model_option
@remote_options
@generation_options(max_new_tokens=None)
def chat(system: str | None, remote: Remote, parameters: dict[str, Any]) -> None:
    """Hold a conversation with the model.

    When it outgrows the model's context, the oldest turns are left out.
    """
    from shoal_launcher.commands.typed_turns import typed_turns

    with remote.connect() as client:
        info = chosen_model(client, remote.model)
        answer_tokens = parameters.get("max_new_tokens", info.max_total_tokens // 4)
        max_prompt_tokens = max(
            1, min(info.max_input_tokens, info.max_total_tokens - answer_tokens)
        )
        parameters.setdefault("truncate", max_prompt_tokens)
        note(f"Talking to {info.model_id}.\n{_CHAT_HELP}")
        history: list[dict[str, str]] = []
        for turn in typed_turns():
            match turn.split(maxsplit=1):
                case ["/exit"]:
                    break
                case ["/clear"]:
                    history.clear()
                    note("Forgotten.")
                case ["/system", *text]:
                    system = "".join(text)
                    note(
                        "The system message is set." if system else "The system message is removed."
                    )
                case [word] if re.fullmatch(r"/\w+", word):
                    note(_CHAT_HELP)
                case _:
                    question = {"role": "user", "content": turn}
                    messages = [*_system_messages(system), *history, question]
                    if reply := _reply(client, messages, parameters):
                        history += [question, reply]


def _reply(
    client: "Client", messages: "Prompt", parameters: dict[str, Any]
) -> dict[str, str] | None:
    """Prints the model's turn, and returns it as a message. None if it failed."""
    from shoal import GenerationError, InvalidRequestError, OverloadedError

    answer = _Answer()
    try:
        with contextlib.suppress(KeyboardInterrupt):
            answer.stream(client, messages, parameters)
    except (InvalidRequestError, GenerationError, OverloadedError) as error:
        if not standard_input.is_terminal():
            raise
        click.echo(f"Error: {error}", err=True)
        return None
    return {"role": "assistant", "content": answer.text, "reasoning_content": answer.reasoning}


def _system_messages(system: str | None) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}] if system else []


@dataclass
class _Answer:
    """An answer as far as it has come, which is what remains of it after Ctrl-C."""

    text: str = ""
    reasoning: str = ""
    response: "Response | None" = None

    def stream(self, client: "Client", prompt: "Prompt", parameters: dict[str, Any]) -> None:
        """Prints the text to standard output, and any reasoning, dimmed, to standard error."""
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")
        on_terminal, started, thinking = sys.stdout.isatty(), False, False
        try:
            with contextlib.closing(client.stream(prompt, **parameters)) as chunks:
                for chunk in chunks:
                    started = True
                    if chunk.reasoning_content:
                        if not thinking:
                            note("[Thinking]")
                        thinking = True
                        self.reasoning += chunk.reasoning_content
                        click.secho(
                            printable(chunk.reasoning_content), err=True, nl=False, dim=True
                        )
                    if chunk.text and thinking:
                        thinking = False
                        note("\n[Answer]")
                    self.text += chunk.text
                    print(printable(chunk.text) if on_terminal else chunk.text, end="", flush=True)
                    self.response = chunk.response
        finally:
            if thinking:
                note("")
            elif started:
                print(flush=True)
        if self.response:
            _note_limits(self.response)


def _note_limits(response: "Response") -> None:
    if response.dropped_messages:
        note(f"[The oldest {response.dropped_messages} messages no longer fit, and were left out.]")
    if response.finish_reason == "length":
        note(f"[Stopped at the limit of {response.generated_tokens} new tokens.]")
