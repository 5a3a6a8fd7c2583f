"""The channel to one shard."""

import asyncio
from collections.abc import Collection
from typing import Any

import grpc
from google.protobuf.message import Message

from shoal_proto import shard_pb2, shard_pb2_grpc
from shoal_router.config import RouterConfig
from shoal_router.errors import RouterError
from shoal_router.shards import wire
from shoal_router.shards.messages import ShardHealth, ShardInfo

Rpc = grpc.aio.UnaryUnaryCall[Any, Any]

_POLL_SECONDS = 0.05
_PING_SECONDS = 0.5
_WATCH_SECONDS = 60.0


class Shard:
    info: ShardInfo  # set by `connect`

    def __init__(self, address: str, config: RouterConfig) -> None:
        self.address = address
        self.problem = "it has not answered"  # why `connect` has not returned yet
        self._timeout = config.shard_timeout
        self._channel = _open_channel(address, config)
        self._stub = shard_pb2_grpc.ShardStub(self._channel)
        secret = config.shard_secret
        self._metadata = (
            grpc.aio.Metadata(("authorization", f"Bearer {secret}")) if secret else None
        )

    def call(self, method: str, request: Message, timeout: float | None = None) -> Rpc:
        """Starts a call, which is sent on the event loop's next turn."""
        call: Rpc = getattr(self._stub, method)(request, metadata=self._metadata, timeout=timeout)
        return call

    async def connect(self, stale_instances: Collection[str]) -> None:
        """Waits until a shard answers here that is not one of the processes which failed."""
        while True:
            try:
                response = await self.call("Info", shard_pb2.InfoRequest(), self._timeout)
            except grpc.aio.AioRpcError as error:
                self._note(error)
            else:
                self.info = wire.decode_info(response)
                if self.info.instance not in stale_instances:
                    return
                self.problem = "it has not been restarted"
            await asyncio.sleep(_POLL_SECONDS)

    async def watch(self) -> grpc.aio.AioRpcError:
        """Returns when the shard fails, busy or idle."""
        try:
            while True:
                await self.call("Health", shard_pb2.HealthRequest(wait_seconds=_WATCH_SECONDS))
        except grpc.aio.AioRpcError as error:
            return error

    async def health(self, timeout: float) -> ShardHealth:
        return wire.decode_health(await self.call("Health", shard_pb2.HealthRequest(), timeout))

    async def close(self) -> None:
        await self._channel.close()

    def _note(self, error: grpc.aio.AioRpcError) -> None:
        """Keeps the reason for a failed attempt to connect. Raises if waiting cannot help."""
        self.problem = " ".join((error.details() or error.code().name).split())
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            raise RouterError(
                f"the shard at {self.address} refused the secret: "
                "give the router and every shard the same --shard-secret"
            )
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            raise RouterError(f"what listens at {self.address} is not a shard of this release")
        # gRPC gives a failed handshake the same code as a closed port, so only its words tell.
        if "CERTIFICATE_VERIFY_FAILED" in self.problem or "Hostname Verification" in self.problem:
            raise RouterError(
                f"the certificate of the shard at {self.address} is not trusted: {self.problem}"
            )


def _open_channel(address: str, config: RouterConfig) -> grpc.aio.Channel:
    # A shard may freeze just after it has answered a ping, so the wait for the next one counts too.
    timeout_ms = round(max(config.shard_timeout - _PING_SECONDS, config.shard_timeout / 2) * 1000)
    options = [
        ("grpc.max_send_message_length", -1),
        ("grpc.max_receive_message_length", -1),
        # gRPC's own threads answer pings, so a busy shard does and a frozen one does not.
        ("grpc.keepalive_time_ms", round(_PING_SECONDS * 1000)),
        ("grpc.keepalive_timeout_ms", timeout_ms),
        ("grpc.http2.ping_timeout_ms", timeout_ms),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 100),
        # A host's name may resolve only once its shard is up, or to a new address after a restart.
        ("grpc.dns_min_time_between_resolutions_ms", 1000),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_retries", 0),
        ("grpc.enable_http_proxy", 0),
    ]
    if config.shard_tls_ca is None or address.startswith("unix:"):
        return grpc.aio.insecure_channel(address, options)
    try:
        credentials = grpc.ssl_channel_credentials(config.shard_tls_ca.read_bytes())
    except OSError as error:
        raise RouterError(f"cannot read --shard-tls-ca: {error}") from error
    return grpc.aio.secure_channel(address, credentials, options)
