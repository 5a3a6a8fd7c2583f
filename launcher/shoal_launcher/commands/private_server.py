"""The process behind `shoal.serve`: `shoal serve` on loopback, with its settings given as JSON.

Standard input holds one object, which maps the names of flags, as Python keywords, to their values.
In place of `model_id` it may have `models`, a list as in a --config file.
"""

import difflib
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import click

from shoal_launcher.commands.serve import serve
from shoal_launcher.errors import LaunchError
from shoal_launcher.processes.lifetime import Parent
from shoal_launcher.processes.local import FREE_LOOPBACK_PORTS, PUBLIC_SERVER_VARIABLES
from shoal_launcher.settings.flags import JSON_OBJECT, Role
from shoal_launcher.settings.options import DEFAULTS, settings_of

_SETTINGS = {setting.keyword: setting for setting in settings_of(Role.LAUNCHER)}
_FOR_PUBLIC_SERVERS = ("hostname", "tls_cert", "tls_key")
_CONFIG_LINE = re.compile(r"^/dev/fd/\d+, line \d+: ")


def main() -> None:
    for variable in PUBLIC_SERVER_VARIABLES:
        os.environ.pop(variable, None)
    os.environ.setdefault("LOG_LEVEL", "warning")
    keywords, config = json.load(sys.stdin), []
    if "models" in keywords and "model_id" not in keywords:
        config = ["--config", _as_config_file(keywords.pop("models"))]
    try:
        arguments = ["-g", "0", *FREE_LOOPBACK_PORTS, *config, *arguments_for(keywords)]
        serve.main(arguments, standalone_mode=False)
    except click.ClickException as error:
        Parent().send("gave_up", reason=_CONFIG_LINE.sub("", error.format_message()))
    except LaunchError as error:
        Parent().send("gave_up", reason=str(error))
    sys.exit(1)


def _as_config_file(models: object) -> str:
    """The path of a file that has no name, and so leaves nothing behind."""
    for variable in _SETTINGS["model_id"].variables:  # which would override the file
        os.environ.pop(variable, None)
    with tempfile.TemporaryFile() as file:
        file.write(json.dumps({"models": models}, ensure_ascii=False).encode())
        file.seek(0)  # on macOS, its reader shares this position
        return f"/dev/fd/{os.dup(file.fileno())}"


def arguments_for(keywords: Mapping[str, Any]) -> Iterator[str]:
    """The command-line arguments that these keywords stand for. None leaves a setting unset."""
    for name, value in keywords.items():
        if name in _FOR_PUBLIC_SERVERS:
            raise LaunchError(f"{name} cannot be set on a private server: run `shoal serve`")
        if name not in _SETTINGS:
            close = difflib.get_close_matches(name, _SETTINGS, n=1)
            advice = f"Did you mean {close[0]!r}?" if close else "`shoal serve --help` lists them"
            raise LaunchError(f"{name!r} is not a setting. {advice}")
        setting = _SETTINGS[name]
        if value is None:
            continue
        if setting.flag.type is JSON_OBJECT:
            yield from setting.arguments(value)
        elif setting.flag.type is not bool:
            yield from setting.arguments(_flag_value(value))
        elif not isinstance(value, bool):
            raise LaunchError(f"{name} is {value!r}: it must be True or False")
        elif value != getattr(DEFAULTS, setting.field):
            yield from setting.arguments(value)
        else:
            # There may be no flag for the default, so keep the environment from overriding it.
            for variable in setting.variables:
                os.environ.pop(variable, None)


def _flag_value(value: object) -> object:
    if isinstance(value, dict):  # lora_adapters={"poet": "adapters/poet"}
        return tuple(f"{key}={item}" for key, item in value.items())
    return tuple(value) if isinstance(value, list) else value


if __name__ == "__main__":
    main()
