"""The launcher's start-up log lines: where the server listens, and what it runs on."""

import json
import logging
import os
import platform
import sys
import time
from importlib import metadata

import psutil

from shoal_launcher.settings.declarations import Settings
from shoal_launcher.settings.devices import Machine
from shoal_launcher.settings.flags import Role
from shoal_launcher.settings.options import changed
from shoal_launcher.settings.ports import with_port
from shoal_router.config import RouterConfig

_STARTED = time.monotonic()
_LIBRARIES = ("shoal", "torch", "transformers", "numba", "triton", "grpcio", "huggingface_hub")
_EXAMPLES: dict[str, tuple[str, object]] = {  # a route and a body, for each task
    "generate": (
        "/generate",
        {"inputs": "The capital of France is", "parameters": {"max_new_tokens": 20}},
    ),
    "classify": ("/predict", {"inputs": "I love this aquarium."}),
    "embed": ("/embed", {"inputs": "Fish swim in shoals."}),
    "rerank": ("/rerank", {"query": "How do fish travel?", "texts": ["By train.", "In shoals."]}),
}

logger = logging.getLogger(__name__)


def seconds_since_start() -> float:
    return time.monotonic() - _STARTED


def ready(settings: Settings | RouterConfig, http_port: int, grpc_port: int, task: str) -> None:
    """Logs the server's addresses, and a curl command to try it with."""
    host, scheme = settings.hostname, "https" if settings.tls_cert else "http"
    logger.info(
        "Ready in %.1f s: HTTP on %s, gRPC on %s",
        seconds_since_start(),
        f"{scheme}://{with_port(host, http_port)}",
        with_port(host, grpc_port),
        extra={"http_port": http_port, "grpc_port": grpc_port},
    )
    reachable = with_port({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), http_port)
    logger.info("In a browser: %s://%s/", scheme, reachable)
    route, body = _EXAMPLES[task]
    key = ' -H "Authorization: Bearer $API_KEY"' if settings.api_key else ""
    logger.info(
        "Try: curl %s://%s%s%s -H 'Content-Type: application/json' -d '%s'",
        scheme,
        reachable,
        route,
        key,
        json.dumps(body),
    )


def environment(settings: Settings, machine: Machine) -> None:
    """Logs the versions, hardware and settings that a bug report needs, without secrets."""
    logger.info("Python %s on %s", sys.version.split()[0], platform.platform())
    logger.info("Libraries: %s", ", ".join(f"{name} {_version(name)}" for name in _LIBRARIES))
    memory = psutil.virtual_memory().total / 2**30
    logger.info("%s cores, %.1f GiB of memory, %d GPUs", os.cpu_count(), memory, len(machine.gpus))
    given = [
        " ".join(setting.arguments("(hidden)" if setting.flag.secret else value))
        for setting, value in changed(settings, Role.LAUNCHER)
    ]
    logger.info("Settings: %s", " ".join(given))


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "absent"
