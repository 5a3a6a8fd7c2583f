"""Checks that involve several settings, defaults that depend on others, and warnings."""

import errno
import socket
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise

import psutil

from shoal_launcher.errors import LaunchError
from shoal_launcher.settings import addresses, tgi
from shoal_launcher.settings.declarations import Settings
from shoal_launcher.settings.flags import Role
from shoal_launcher.settings.model_list import adapter_names
from shoal_launcher.settings.options import DEFAULTS, changed
from shoal_router.config import DEFAULT_MODEL_NAME
from shoal_shard.config import KV_CACHE_DTYPES, QUANTIZE_CHOICES


def validate_and_complete(settings: Settings) -> Settings:
    """Raises LaunchError for invalid settings, and fills in the defaults that depend on others."""
    for refusal in _refusals(settings):
        raise LaunchError(refusal)
    if settings.rope_scaling or settings.rope_factor:
        settings = replace(
            settings,
            rope_scaling=settings.rope_scaling or "linear",
            rope_factor=settings.rope_factor or 1.0,
        )
    if settings.grpc_port is None:
        settings = replace(settings, grpc_port=settings.port and settings.port + 1)
    return replace(
        settings,
        hostname=addresses.listening_address(settings.hostname),
        cors_allow_origin=tuple(map(addresses.as_browsers_send, settings.cors_allow_origin)),
        max_input_tokens=settings.max_input_tokens or settings.max_input_length,
        kv_cache_dtype=KV_CACHE_DTYPES[settings.kv_cache_dtype or "auto"],
    )


def _refusals(s: Settings) -> Iterator[str]:
    yield from addresses.refusals(s)
    if not s.model_id.strip():
        yield "--model-id is empty: name a model, or leave the flag out for the default one"
    for flag, value, choices in (
        ("--quantize", s.quantize, QUANTIZE_CHOICES),
        ("--kv-cache-dtype", s.kv_cache_dtype, KV_CACHE_DTYPES),
    ):
        if value is not None and value not in choices:
            yield f"{flag} {value} is not supported: give one of {', '.join(choices)}"
    adapters = adapter_names(s)
    for name in adapters.intersection(s.served_model_names):
        yield f"{name} is both a --served-model-name and one of --lora-adapters: rename one"
    if DEFAULT_MODEL_NAME in adapters - {s.model_id}:
        yield f"{DEFAULT_MODEL_NAME} always means the base model: rename it in --lora-adapters"
    if s.arithmetic == "bfloat16" and s.dtype == "float32":
        yield "--dtype float32 never rounds, and --arithmetic bfloat16 does: give only one"
    if s.disk_cache and not s.prefix_caching:
        yield "--disk-cache keeps the prefixes that --no-prefix-caching rules out: give only one"
    if s.max_input_tokens and s.max_input_length:
        yield "--max-input-length is the older name of --max-input-tokens: give only one"
    if s.grpc_port is None and s.port == 65535:
        yield "--port 65535 leaves no next port for gRPC: give --grpc-port"
    if s.port and s.port == s.grpc_port:
        yield f"--port and --grpc-port are both {s.port}: they must differ"
    if (s.tls_cert is None) != (s.tls_key is None):
        yield "--tls-cert and --tls-key go together: give both"
    if (s.shard_tls_cert is None) != (s.shard_tls_key is None):
        yield "--shard-tls-cert and --shard-tls-key go together: give both"
    for flag, secret in (("--api-key", s.api_key), ("--shard-secret", s.shard_secret)):
        if secret is not None and not _is_valid_header_value(secret):
            yield f"{flag} must be printable ASCII, not empty, with no space or newline at its ends"


def _is_valid_header_value(text: str) -> bool:
    return bool(text) and text.isascii() and text.isprintable() and text == text.strip()


def notices(settings: Settings, environ: Mapping[str, str]) -> Iterator[str]:
    """A warning for each flag or variable that was given to the launcher but has no effect."""
    for setting, _ in changed(settings, Role.LAUNCHER):
        if setting.flag.ignored:
            yield f"{setting.name} is ignored: {setting.flag.ignored}"
    for variable, reason in tgi.IGNORED_VARIABLES.items():
        if environ.get(variable):
            yield f"{variable} is ignored: {reason}"


def require_free_ports(settings: Settings) -> None:
    """Reports a busy port at once, before any time is spent on downloading or loading a model."""
    family = socket.AF_INET6 if ":" in settings.hostname else socket.AF_INET
    for flag, port in (("--port", settings.port), ("--grpc-port", settings.grpc_port)):
        try:
            with socket.socket(family) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind((settings.hostname, port))
        except OSError as error:
            is_next = flag == "--grpc-port" and port == settings.port + 1
            purpose = ", the one after --port, for gRPC" if is_next else ""
            holder = _holder_of(port) if error.errno == errno.EADDRINUSE else None
            raise LaunchError(
                f"cannot listen on {settings.hostname} port {port}{purpose}: "
                f"{holder or error.strerror}; choose another {flag} or --hostname"
            ) from None


def _holder_of(port: int | None) -> str | None:
    """Says so if it is another Shoal server, whose user may know of only one of its two ports."""
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        flags = dict(pairwise(words))
        if "router" not in words or "--grpc-port" not in flags:
            continue
        http_port = flags.get("--port", str(DEFAULTS.port))
        if str(port) == flags["--grpc-port"]:
            holder = f"it is the gRPC port of the Shoal server on port {http_port}"
        elif str(port) == http_port:
            holder = "another Shoal server is using it"
        else:
            continue
        return (
            f"{holder}. Each server takes two ports, or one can serve several models, as in "
            "`shoal serve A B`"
        )
    return None
