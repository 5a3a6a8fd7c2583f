"""Reads the user's turns in `shoal chat`, from a terminal or from a pipe."""

import sys
from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from shoal_launcher.commands import standard_input
from shoal_launcher.commands.terminal import note


def typed_turns() -> Iterator[str]:
    """Yields each turn that is not blank. In a pipe, a turn is a line."""
    turns = _from_terminal() if standard_input.is_terminal() else standard_input.lines()
    return (text for turn in turns if (text := turn.strip()))


def _from_terminal() -> Iterator[str]:
    session: PromptSession[str] = PromptSession(
        ">>> ",
        multiline=True,
        prompt_continuation="... ",
        key_bindings=key_bindings(),
        output=create_output(sys.stderr, always_prefer_tty=True),  # stdout carries only answers
    )
    while True:
        note("")
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            note("Ctrl-D or /exit leaves.")
        except EOFError:
            return


def key_bindings() -> KeyBindings:
    """Enter sends the turn. Alt-Enter, or Enter after a backslash, starts a new line."""
    bindings = KeyBindings()

    @bindings.add("enter")
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if _is_inside_a_paste(event):
            buffer.insert_text("\n")
        elif buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @bindings.add("escape", "enter")
    def start_a_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return bindings


def _is_inside_a_paste(event: KeyPressEvent) -> bool:
    """Whether more text arrived together with this Enter, faster than anyone types.

    Most terminals mark a paste, and prompt_toolkit then inserts it whole. This is for the others.
    A command that was typed ahead is not part of a paste.
    """
    waiting = "".join(key.data for key in event.key_processor.input_queue).lstrip()
    is_text = waiting[:1].isprintable() and waiting[:1] not in ("", "/")
    return is_text and not event.current_buffer.text.startswith("/")
