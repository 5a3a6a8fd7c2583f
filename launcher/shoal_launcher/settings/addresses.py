"""Checks the flags that hold addresses. One that cannot be understood stops the start."""

import ipaddress
import re
import socket
from collections.abc import Iterator

from shoal_launcher.errors import LaunchError
from shoal_launcher.settings.declarations import Settings
from shoal_launcher.settings.flags import flag_of

_NAME = r"[\w-]+(?:\.[\w-]+)*\.?"
_IPV6 = r"\[[0-9a-f:.]+(?:%\w+)?\]"
_HOST = rf"(?:{_NAME}|{_IPV6})"
_HOST_PATTERN = rf"(?:[\w*.-]+|{_IPV6})"
_PORT = r"(?::(?P<port>[0-9]{1,5}))"

# For each setting: the pattern of a value, and what to write instead.
_FORMS = {
    "cors_allow_origin": (
        rf"\*|null|[a-z][a-z0-9+.-]*://{_HOST_PATTERN}?(?:{_PORT}|:\*)?/?",
        "SCHEME://HOST[:PORT], such as https://app.example.com, or * for any",
    ),
    "allowed_hosts": (
        r"[\w*.-]+",
        "a name with no scheme or port, such as llm.example.com, or * for any",
    ),
    "allowed_media_domains": (
        rf"{_HOST}{_PORT}?",
        "HOST or HOST:PORT, with no scheme, path or *",
    ),
    "otlp_endpoint": (
        rf"unix:.+|(?:(?-i:https?)://|dns:///?)?{_HOST}{_PORT}?(?:/.*)?",
        "http://HOST:PORT, or https://HOST:PORT for TLS",
    ),
}


def refusals(settings: Settings) -> Iterator[str]:
    for field, (pattern, form) in _FORMS.items():
        given = getattr(settings, field)
        for value in given if isinstance(given, tuple) else filter(None, [given]):
            if not _matches(pattern, value):
                yield f"{flag_of(field)} {value} is not understood: write {form}"


def as_browsers_send(origin: str) -> str:
    """The origin without a final slash or its scheme's default port."""
    origin = origin if origin.endswith("://") else origin.removesuffix("/")
    default_port = {"http": ":80", "https": ":443"}.get(origin.partition(":")[0].lower(), "")
    return origin.removesuffix(default_port)


def listening_address(hostname: str) -> str:
    """The IP address that --hostname stands for."""
    if hostname.lower() == "localhost":
        return "127.0.0.1"
    if address := _ip_address(hostname):
        return address
    host, _, port = hostname.rpartition(":")
    if port.isdecimal() and (_ip_address(host) or host.lower() == "localhost"):
        raise LaunchError(
            f"--hostname {hostname} has a port: write --hostname {host} --port {port}"
        )
    raise LaunchError(
        f"--hostname {hostname!r} is not an IP address: write 127.0.0.1 for this machine alone, "
        "0.0.0.0 for every interface, or the address of one"
    )


def only_names_the_machine(variable: str, default: str) -> bool:
    """Whether this value of HOSTNAME is what containers and shells put there, and so no setting.

    A machine may be named after its address. That narrows a default of every interface, as in TGI,
    but must not widen one of loopback.
    """
    if variable.lower() == "localhost":
        return False
    if variable == socket.gethostname():
        return not _ip_address(variable) or default != "0.0.0.0"
    return _matches(_NAME, variable) and not re.match(r"[0-9]+\.", variable)


def require_host_and_port(flag: str, address: str, form: str = "HOST:PORT") -> None:
    if not _matches(_HOST + _PORT, address):
        raise LaunchError(f"{flag} {address} is no address: write {form}")


def require_shard_address(flag: str, address: str, settings: Settings) -> None:
    if address.startswith("unix:") and address != "unix:":
        return
    require_host_and_port(flag, address, "HOST:PORT or unix:PATH")
    if settings.shard_secret is None:
        raise LaunchError(
            f"{flag} {address} is on TCP, which needs a secret: "
            "set SHOAL_SHARD_SECRET to the same value for the router and every shard"
        )


def _matches(pattern: str, text: str) -> bool:
    found = re.fullmatch(pattern, text, re.IGNORECASE | re.ASCII)
    return bool(found and 0 < int(found.groupdict().get("port") or 1) < 65536)


def _ip_address(text: str) -> str | None:
    try:
        return str(ipaddress.ip_address(text.strip("[]")))
    except ValueError:
        return None
