"""A shard's main function: load the model, then serve until a signal or a failed step."""

import gc
import logging
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from queue import Empty, SimpleQueue

import grpc

from shoal_common.errors import StartupError
from shoal_common.heap import share_arenas
from shoal_common.progress import Progress
from shoal_common.signals import LONGEST_WAIT_SECONDS
from shoal_common.start_cache.background import wait_for_writes
from shoal_shard.compute_thread import ComputeThread
from shoal_shard.config import BACKENDS, ShardConfig
from shoal_shard.hardware.ranks import CollectiveError, RankGroup
from shoal_shard.models.draft_model import load_draft_model
from shoal_shard.models.loading import load_model
from shoal_shard.servicer import ShardServicer
from shoal_shard.warmup.precompiling import start_precompiling

logger = logging.getLogger(__name__)

_NEVER = 2**31 - 1
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.so_reuseport", 0),  # so that a second shard on this port fails to start
    # The router pings to find frozen shards, at a rate of its choosing.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 10),
    ("grpc.http2.max_ping_strikes", 0),
    # Only the router decides that a connection is dead. These would all expire during a pause.
    ("grpc.keepalive_timeout_ms", _NEVER),
    ("grpc.http2.ping_timeout_ms", _NEVER),
    ("grpc.http2.settings_timeout", _NEVER),
    ("grpc.server_max_unrequested_time_in_server", _NEVER),
]
# A call that arrives before its turn blocks a thread, so this must exceed the calls in flight.
_RPC_THREADS = 64
# How long a failed shard stays up, so that the router hears its error and not a closed socket.
_LINGER_SECONDS = 1.0
# How long a shard that is told to stop goes on saving its packed weights. The launcher allows 5 s.
_WRITE_SECONDS = 3.0


def preload(device: str) -> None:
    """Does what every shard on this device would, for a process that shards are forked from."""
    if device == "cpu":
        import_module(BACKENDS["cpu"].class_path.partition(":")[0])
        precompile = import_module(str(BACKENDS["cpu"].precompiler))
        precompile.load_kernels(precompile.layer_kernels())


def serve(config: ShardConfig) -> None:
    """Returns after SIGTERM or SIGINT. Exits with status 1 after a failed step."""
    if not config.listen.startswith("unix:") and not config.shard_secret:
        raise StartupError(f"a shard that listens on TCP ({config.listen}) needs --shard-secret")
    credentials = _credentials(config)
    share_arenas()
    start_precompiling(config)
    compute, started = ComputeThread(), time.perf_counter()
    try:  # on the compute thread, because CUDA's current device belongs to a thread
        with Progress("loading the model").reported(logger):
            loaded = compute.run(
                lambda: load_model(config, RankGroup.join(config, compute.abandon))
            )
            draft = compute.run(lambda: load_draft_model(config, loaded.model))
    except CollectiveError as error:
        raise StartupError(f"lost another rank while loading: {error}") from error
    logger.info("Loaded %s in %.1f s", loaded.description, time.perf_counter() - started)
    # A full garbage collection over torch's and transformers' objects would stall a step.
    gc.freeze()

    server = grpc.server(ThreadPoolExecutor(_RPC_THREADS), options=_OPTIONS)
    ShardServicer(config, loaded, compute, draft).add_to(server)
    try:
        if credentials:
            server.add_secure_port(config.listen, credentials)
        else:
            server.add_insecure_port(config.listen)
    except RuntimeError as error:
        raise StartupError(f"cannot listen on {config.listen}: is it in use?") from error

    _serve_until_stopped(server, compute)
    if failure := compute.failure:
        if not isinstance(failure, StartupError):  # the router reports those
            expected = isinstance(failure, CollectiveError)
            logger.error("Step failed: %s", failure, exc_info=None if expected else failure)
        time.sleep(_LINGER_SECONDS)
    server.stop(grace=None).wait(1)
    if failure:
        raise SystemExit(1)
    wait_for_writes(_WRITE_SECONDS)


def _serve_until_stopped(server: grpc.Server, compute: ComputeThread) -> None:
    stops: SimpleQueue[None] = SimpleQueue()  # a handler could interrupt an Event inside its lock
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stops.put(None))
    server.start()
    with compute.watch(lambda: stops.put(None)):
        while True:
            with suppress(Empty):
                return stops.get(timeout=LONGEST_WAIT_SECONDS)


def _credentials(config: ShardConfig) -> grpc.ServerCredentials | None:
    certificate, key = config.shard_tls_cert, config.shard_tls_key
    if not (certificate and key):
        return None
    try:
        return grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())])
    except OSError as error:
        raise StartupError(f"cannot read {error.filename}: {error.strerror}") from error
