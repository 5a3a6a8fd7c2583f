"""`shoal serve` and `text-generation-launcher`, which differ only in the default --hostname."""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

from shoal_launcher.commands.version import with_version
from shoal_launcher.models.listings import Unchecked
from shoal_launcher.models.resolve import resolve_adapters, resolve_model
from shoal_launcher.processes import announce, lifetime
from shoal_launcher.processes.supervisor import Outdated, Supervisor
from shoal_launcher.settings import checks, devices
from shoal_launcher.settings.declarations import Settings
from shoal_launcher.settings.flags import Role
from shoal_launcher.settings.listing import Listed, Listing
from shoal_launcher.settings.model_list import each_model, loads_on_demand
from shoal_launcher.settings.options import SettingsCommand

logger = logging.getLogger(__name__)


def _serve_command(name: str, default_hostname: str) -> SettingsCommand:
    def run(settings: Settings) -> None:
        """Serve one model, or several, over HTTP and gRPC.

        Fetches them, then starts a router and the shards, and watches them. Of several models, each
        is loaded when a request first asks for it.
        """
        with lifetime.process(settings, "launcher") as parent:
            models = _prepare(settings)

            def on_ready(http_port: int, grpc_port: int, task: str) -> None:
                announce.ready(models[0], http_port, grpc_port, task)
                parent.send("ready", http_port=http_port, grpc_port=grpc_port)

            try:
                _supervise(models, on_ready, Unchecked())
            except Outdated as update:
                lifetime.exit_on_stop_signals()
                logger.info("Starting again, since %s", update)
                _supervise(models, on_ready, None)
            logger.info("Stopped")

    return SettingsCommand(name, Role.LAUNCHER, run, Settings(hostname=default_hostname))


def _prepare(settings: Settings) -> list[Settings]:
    """Validates the settings and picks each model's device, once for all the children.

    The quick checks come first, so that a bad flag is reported before any download.
    """
    machine = devices.inspect_machine()
    if settings.env:
        announce.environment(settings, machine)
    models = list(map(checks.validate_and_complete, each_model(settings)))
    assignments = [devices.assign(model, machine, os.environ) for model in models]
    checks.require_free_ports(models[0])
    notices = [notice for model in models for notice in checks.notices(model, os.environ)]
    for notice in filter(None, dict.fromkeys([*notices, *(each.notice for each in assignments)])):
        logger.warning("%s", notice)

    return [
        replace(model, device=assignment.device, world_size=assignment.num_shard)
        for model, assignment in zip(models, assignments, strict=True)
    ]


def _supervise(
    models: Sequence[Settings],
    on_ready: Callable[[int, int, str], None],
    unchecked: Unchecked | None,
) -> None:
    """With `unchecked`, a cached model starts at once, and the Hub is asked meanwhile."""
    supervisor = Supervisor(_listing([_find_files(each, unchecked) for each in models]), on_ready)

    def look_for_updates() -> None:
        if unchecked and (updates := unchecked.find_updates()):
            supervisor.report_update(", and ".join(updates))

    threading.Thread(target=look_for_updates, daemon=True).start()
    supervisor.run()


def _find_files(settings: Settings, unchecked: Unchecked | None) -> Settings:
    settings = resolve_model(settings, unchecked=unchecked)
    adapters = resolve_adapters(settings, unchecked)
    return replace(settings, lora_adapters=tuple(f"{id}={path}" for id, path in adapters.items()))


def _listing(models: Sequence[Settings]) -> Listing:
    if loads_on_demand(models):
        from shoal_launcher.models.budget import share_memory  # slow to import

        return share_memory(models)
    [settings] = models
    logger.info(
        "Found %s in %.1f s; starting a router and %d %s shard%s",
        settings.model_id,
        announce.seconds_since_start(),
        settings.world_size,
        settings.device,
        "s" if settings.world_size > 1 else "",
    )
    return Listing([Listed(settings)])


serve = _serve_command("serve", "127.0.0.1")
tgi_launcher = with_version(_serve_command("text-generation-launcher", "0.0.0.0"))
