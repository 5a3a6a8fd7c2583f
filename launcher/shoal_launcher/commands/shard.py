"""`shoal shard`: builds one shard's config from the settings, and runs it."""

import os
from collections.abc import Mapping
from dataclasses import replace

from shoal_common.errors import StartupError
from shoal_common.imports import without_garbage_collection
from shoal_launcher.errors import LaunchError
from shoal_launcher.models.resolve import resolve_adapters, resolve_model
from shoal_launcher.processes import lifetime
from shoal_launcher.settings import addresses, checks, devices
from shoal_launcher.settings.declarations import Settings
from shoal_launcher.settings.flags import Role
from shoal_launcher.settings.options import SettingsCommand, config_from
from shoal_launcher.settings.ports import with_port
from shoal_shard.config import ShardConfig


def shard_config(settings: Settings, environ: Mapping[str, str]) -> ShardConfig:
    settings = checks.validate_and_complete(settings)
    if settings.rank >= settings.world_size:
        raise LaunchError(
            f"--rank {settings.rank} is not below --world-size, {settings.world_size}: "
            "ranks count from 0"
        )
    local_rank = settings.rank if settings.local_rank is None else settings.local_rank
    listen = with_port(settings.listen, settings.shard_port + local_rank)
    addresses.require_shard_address("--listen", listen, settings)
    rendezvous = settings.rendezvous or _rendezvous(settings, environ)
    # Local rank r uses GPU r, so this host must be able to run at least r + 1 shards.
    ranks_so_far = replace(settings, num_shard=local_rank + 1)
    device = devices.assign(ranks_so_far, devices.inspect_machine(), environ).device
    settings = resolve_model(settings, text=False)  # first, as it may turn out to be an adapter
    return config_from(
        ShardConfig,
        settings,
        lora_adapters=resolve_adapters(settings),
        is_stored_quantised=False,
        dry_run=False,
        device=device,
        device_index=local_rank if device == "cuda" else 0,
        cuda_graphs=tuple(sorted(set(settings.cuda_graphs) - {0})),
        rendezvous=rendezvous,
        listen=listen,
    )


def _rendezvous(settings: Settings, environ: Mapping[str, str]) -> str:
    """The torch.distributed URL through which the ranks find each other."""
    if "TORCHELASTIC_RUN_ID" in environ:  # torchrun hosts the rendezvous store itself
        return "env://"
    master = with_port(settings.master_addr, settings.master_port)
    addresses.require_host_and_port("--master-addr", master, "HOST or HOST:PORT")
    return f"tcp://{master}"


def _run(settings: Settings) -> None:
    """Run one shard, by hand or under torchrun.

    It connects to the other ranks, loads its slice of the model, and waits for `shoal router`.
    """
    with lifetime.process(settings, "shard", settings.rank, expected=(StartupError,)) as parent:
        config = shard_config(settings, os.environ)

        with without_garbage_collection():
            from shoal_shard.server import serve

        parent.send("imported")
        serve(config)


shard = SettingsCommand("shard", Role.SHARD, _run)
