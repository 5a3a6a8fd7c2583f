"""`shoal router`."""

from shoal_launcher.errors import LaunchError
from shoal_launcher.models.resolve import resolve_model
from shoal_launcher.processes import announce, lifetime
from shoal_launcher.settings import checks
from shoal_launcher.settings.declarations import Settings
from shoal_launcher.settings.flags import Role
from shoal_launcher.settings.options import SettingsCommand, config_from
from shoal_router.config import RouterConfig
from shoal_router.errors import RouterError


def router_config(settings: Settings) -> RouterConfig:
    settings = checks.settle(settings)
    if not settings.shards:
        raise LaunchError("give each shard's address with --shard HOST:PORT, or use `shoal serve`")
    for address in settings.shards:
        checks.require_shard_address("--shard", address, settings)
    checks.require_free_ports(settings)
    return config_from(RouterConfig, resolve_model(settings, weights=False))


def _run(settings: Settings) -> None:
    """Run the router alone, for shards that were started apart.

    It waits for every --shard, in any order, and opens its ports once they are warm.
    """
    with lifetime.process(settings, "router", expected=(RouterError,)) as parent:
        lifetime.on_stop_signals(lambda _: lifetime.leave(0))  # until the router takes over
        config = router_config(settings)

        def on_ready(http_port: int, grpc_port: int) -> None:
            if not parent.tell("ready", http_port=http_port, grpc_port=grpc_port):
                announce.ready(config, http_port, grpc_port)

        def on_shard_failure(rank: int, reason: str) -> bool:
            parent.tell("shard_failed", rank=rank, reason=reason)
            return settings.max_shard_restarts > 0

        from shoal_router.server import serve

        serve(config, on_ready, on_shard_failure)


router = SettingsCommand("router", Role.ROUTER, _run)
