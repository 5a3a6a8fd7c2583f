"""`shoal generate` and `shoal chat`: answers streamed to the terminal."""

import contextlib
import io
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from shoal_launcher.commands.client_options import (
    Remote,
    chat_option,
    generation_options,
    note,
    remote_options,
    system_option,
)

if TYPE_CHECKING:
    from shoal import Client, Prompt

_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_CHAT_HELP = "/clear forgets the conversation, /exit leaves, and Ctrl-C stops an answer."


@click.command()
@click.argument("prompt", required=False)
@chat_option
@system_option
@remote_options
@generation_options(max_new_tokens=256)
def generate(
    prompt: str | None,
    as_chat: bool,
    system: str | None,
    remote: Remote,
    parameters: dict[str, Any],
) -> None:
    """Stream the answer to one prompt.

    The model continues PROMPT as it stands, unless --chat is given. With no PROMPT, or with -, it
    is read from standard input.
    """
    if prompt is None and sys.stdin.isatty():
        raise click.UsageError('give a prompt, as in: shoal generate "Once upon a time"')
    if prompt is None or prompt == "-":
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape").rstrip("\r\n")
    messages = [*_system_messages(system), {"role": "user", "content": prompt}]
    with remote.connect() as client:
        _print_answer(client, messages if as_chat or system else prompt, parameters, [])


@click.command()
@system_option
@remote_options
@generation_options(max_new_tokens=None)
def chat(system: str | None, remote: Remote, parameters: dict[str, Any]) -> None:
    """Hold a conversation with the model.

    When it outgrows the model's context, the oldest turns are left out.
    """
    from shoal import GenerationError, InvalidRequestError, OverloadedError

    with remote.connect() as client:
        info = client.info()
        answer_tokens = parameters.get("max_new_tokens", info.max_total_tokens // 4)
        max_prompt_tokens = max(
            1, min(info.max_input_tokens, info.max_total_tokens - answer_tokens)
        )
        parameters.setdefault("truncate", max_prompt_tokens)
        note(f"Talking to {info.model_id}.\n{_CHAT_HELP}")
        messages = _system_messages(system)
        for line in _typed_lines():
            if line == "/exit":
                break
            if line == "/clear":
                messages = _system_messages(system)
                note("Forgotten.")
            elif re.fullmatch(r"/\w+", line):
                note(_CHAT_HELP)
            else:
                asked, pieces = [*messages, {"role": "user", "content": line}], list[str]()
                try:
                    with contextlib.suppress(KeyboardInterrupt):
                        _print_answer(client, asked, parameters, pieces)
                    messages = [*asked, {"role": "assistant", "content": "".join(pieces)}]
                except (InvalidRequestError, GenerationError, OverloadedError) as error:
                    if not sys.stdin.isatty():
                        raise
                    click.echo(f"Error: {error}", err=True)


def _system_messages(system: str | None) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}] if system else []


def _typed_lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
    while True:
        try:
            if line := input("\n>>> " if interactive else "").strip():
                yield line
        except KeyboardInterrupt:
            note("\nCtrl-D or /exit leaves.")
        except EOFError:
            click.echo(err=True, nl=interactive)
            return


def _print_answer(
    client: "Client", prompt: "Prompt", parameters: dict[str, Any], pieces: list[str]
) -> None:
    """Streams the answer to standard output.

    Each piece of text is also appended to `pieces`, so that the caller keeps a partial answer after
    Ctrl-C.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    on_terminal, response = sys.stdout.isatty(), None
    try:
        with contextlib.closing(client.stream(prompt, **parameters)) as chunks:
            for chunk in chunks:
                pieces.append(chunk.text)
                shown = _TERMINAL_CONTROLS.sub("", chunk.text) if on_terminal else chunk.text
                print(shown, end="", flush=True)
                response = chunk.response
    finally:
        if pieces:
            print(flush=True)
    if response and response.dropped_messages:
        note(f"[The oldest {response.dropped_messages} messages no longer fit, and were left out.]")
    if response and response.finish_reason == "length":
        note(f"[Stopped at the limit of {response.generated_tokens} new tokens.]")
