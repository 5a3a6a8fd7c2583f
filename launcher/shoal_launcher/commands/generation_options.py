"""The flags that set a request's parameters."""

import functools
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

from shoal_launcher.commands.client_options import Callback
from shoal_launcher.settings.flags import flag_of
from shoal_proto.parameters import NAMED_PARAMETERS, NamedParameter

_ON_OR_OFF = ("thinking", "strict")  # the switches for which off differs from unset


def _read_schema(_context: click.Context, _option: click.Parameter, value: str | None) -> Any:
    """The value is a file's name, or the schema itself."""
    if value is None:
        return None
    is_inline = value.lstrip().startswith("{")
    try:
        return json.loads(value if is_inline else Path(value).read_bytes())
    except OSError as error:
        raise click.BadParameter(f"cannot read {value}: {error.strerror}") from None
    except ValueError as error:
        raise click.BadParameter(f"{'this' if is_inline else value} is not JSON: {error}") from None


def _flag_type(named: NamedParameter) -> Any:
    maximum = named.maximum if math.isfinite(named.maximum) else None
    number_range: Any = click.FloatRange if named.value_type is float else click.IntRange
    return number_range(named.minimum, maximum, min_open=named.exclusive_minimum)


def _generation_flags(max_new_tokens: int | None) -> dict[str, dict[str, Any]]:
    """The arguments of `click.option` for each flag, by the client's keyword for it."""
    count = click.IntRange(min=1)
    return {
        "max_new_tokens": {
            "type": count,
            "default": max_new_tokens,
            "show_default": True if max_new_tokens else "as many as fit",
            "help": "The most tokens to generate.",
        },
        **{
            name: {"type": _flag_type(named), "help": named.description}
            for name, named in NAMED_PARAMETERS.items()
            if named.has_flag
        },
        # Replaces the table's entry: the API also accepts 0, which selects greedy decoding.
        "temperature": {
            "type": click.FloatRange(min=0),
            "help": "Divides the logits. 0 is greedy.",
        },
        "seed": {"type": click.IntRange(0, 2**64 - 1), "help": "Makes sampling repeatable."},
        "stop": {"multiple": True, "help": "End the answer at this text. Repeatable."},
        "ignore_eos": {"is_flag": True, "help": "Keep generating after an end-of-sequence token."},
        "truncate": {"type": count, "help": "Keep only this many of the prompt's last tokens."},
        "json_schema": {
            "type": click.Path(),
            "metavar": "FILE|JSON",
            "callback": _read_schema,
            "help": "Answer in JSON that satisfies this schema.",
        },
        "strict": {
            "default": None,
            "help": "Refuse a schema that cannot be enforced whole.  [default: strict]",
        },
        "regex": {"help": "Answer in text that matches this."},
        "adapter_id": {"help": "Use this LoRA adapter."},
        "priority": {
            "type": click.IntRange(-(2**31), 2**31 - 1),
            "metavar": "N",
            "help": "Lower goes first on a busy server.  [default: 0]",
        },
        "reasoning_effort": {
            "metavar": "EFFORT",
            "help": "How much a reasoning model reasons: low, medium or high. Implies a chat.",
        },
        "thinking": {"default": None, "help": "Switch reasoning on or off. Implies a chat."},
        "thinking_token_budget": {
            "type": click.IntRange(0, 2**32 - 1),
            "metavar": "N",
            "help": "The most tokens of reasoning, after which the answer comes. Implies a chat.",
        },
    }


GENERATION_FLAGS = tuple(_generation_flags(None))


def generation_options(max_new_tokens: int | None) -> Callable[[Callback], Callback]:
    """Adds the generation flags, and passes their values to the command as `parameters`.

    `parameters` holds the client's keyword arguments for the flags that are set. `max_new_tokens`
    is the default of the flag of that name.
    """
    flags = _generation_flags(max_new_tokens)

    def decorate(command: Callback) -> Callback:
        @functools.wraps(command)
        def gather(**others: Any) -> None:
            values = {name: others.pop(name) for name in flags}
            parameters = {
                name: value
                for name, value in values.items()
                if value not in (None, ()) and (value is not False or name in _ON_OR_OFF)
            }
            for name, value in parameters.items():
                if isinstance(value, float) and not math.isfinite(value):
                    raise click.BadParameter(f"{value} is not finite", param_hint=flag_of(name))
            command(parameters=parameters, **others)

        decorated: Callback = gather
        for name, attributes in reversed(flags.items()):
            negation = f"/--no-{name}" if name in _ON_OR_OFF else ""
            decorated = click.option(flag_of(name) + negation, **attributes)(decorated)
        return decorated

    return decorate


def asks_for_reasoning(parameters: Mapping[str, Any]) -> bool:
    """Whether a flag about reasoning is set. Those act through the chat template."""
    return bool(parameters.keys() & {"reasoning_effort", "thinking", "thinking_token_budget"})
