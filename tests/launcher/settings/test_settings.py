import os
import random
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from shoal_launcher import reference
from shoal_launcher.cli import shoal
from shoal_launcher.commands.router import router_config
from shoal_launcher.commands.serve import tgi_launcher
from shoal_launcher.commands.shard import shard_config
from shoal_launcher.errors import LaunchError
from shoal_launcher.settings import checks
from shoal_launcher.settings.declarations import Settings
from shoal_launcher.settings.flags import FILE, FOLDER, JSON_OBJECT, PATH, ListOf, Role
from shoal_launcher.settings.options import (
    SETTINGS,
    child_arguments,
    child_environment,
    settings_of,
)
from shoal_router.config import RouterConfig
from shoal_shard.config import ShardConfig
from tests.support.launcher.settings import BY_HAND, TGI_FLAGS, parse
from tests.support.paths import ROOT


def test_no_flags_give_the_declared_defaults():
    for command in ("serve", "router", "shard"):
        assert parse(command=command) == Settings()
    assert parse(command="text-generation-launcher") == Settings(hostname="0.0.0.0")


@pytest.mark.parametrize("name", TGI_FLAGS)
def test_a_tgi_flag_and_its_variable_mean_the_same(name, monkeypatch):
    value = TGI_FLAGS[name]
    from_flag = parse(f"--{name}", *filter(None, [value]))
    monkeypatch.setenv(name.upper().replace("-", "_"), value or "true")
    assert parse() == from_flag != Settings()


def test_no_new_variable_can_clash_with_what_a_tgi_host_already_sets():
    torchrun = {"rank", "world-size", "local-rank"}
    inherited = {name.upper().replace("-", "_") for name in (*TGI_FLAGS, *torchrun)}
    variables = {setting.variables[0] for setting in SETTINGS if setting.variables}
    inherited |= {"PREFIX_CACHING", "LOG_LEVEL"}  # TGI has no flags for these
    inherited |= {"AUTO_TRUNCATE"}  # TEI's
    assert [each for each in variables - inherited if not each.startswith("SHOAL_")] == []


@pytest.mark.parametrize("command", ["serve", "router", "shard"])
@pytest.mark.parametrize("link", ["tcp://10.96.0.7:81", "udp://[fd00::7]:81"])
def test_the_variables_that_kubernetes_makes_for_services_are_no_ports(command, link, monkeypatch):
    for service in ("SHOAL_GRPC", "SHOAL_SHARD", "MASTER", "PROMETHEUS"):
        monkeypatch.setenv(f"{service}_PORT", link)
    assert parse(command=command) == Settings()
    with pytest.raises(click.BadParameter):
        parse("--grpc-port", link)


def test_every_tgi_flag_is_used_refused_or_noticed():
    in_configs = {field.name for kind in (RouterConfig, ShardConfig) for field in fields(kind)}
    used_by_the_launcher = {
        "revision",
        "sharded",
        "num_shard",
        "max_input_length",
        "shard_uds_path",
        "huggingface_hub_cache",
        "weights_cache_override",
        "json_output",
    }
    for name, value in TGI_FLAGS.items():
        if name.replace("-", "_") not in in_configs | used_by_the_launcher:
            settings = parse(f"--{name}", *filter(None, [value]))
            try:
                [told] = checks.notices(checks.validate_and_complete(settings), {})
            except LaunchError as refusal:
                told = str(refusal)
            assert told.startswith(f"--{name} ")


def test_variables_that_cannot_matter_are_noticed():
    [notice] = checks.notices(Settings(), {"ATTENTION": "flashinfer", "PATH": "/bin"})
    assert notice.startswith("ATTENTION is ignored")


def test_short_flags_sagemaker_variables_and_lists(monkeypatch):
    monkeypatch.setenv("HF_MODEL_ID", "org/model")
    monkeypatch.setenv("PREFIX_CACHING", "0")
    monkeypatch.setenv("TRUST_REMOTE_CODE", "false")
    monkeypatch.setenv("PORT", "80")
    monkeypatch.setenv("LORA_ADAPTERS", "a=/my adapters/a, b")
    given = parse("-p", "81", "-g", "0", "-e", "--cuda-graphs", "1,2", "--cuda-graphs", "8")
    assert given == Settings(
        model_id="org/model",
        prefix_caching=False,
        port=81,
        graceful_termination_timeout=0,
        env=True,
        cuda_graphs=(1, 2, 8),
        lora_adapters=("a=/my adapters/a", "b"),
    )


def random_value(setting, rng):
    kind = setting.flag.type
    if kind is bool:
        return rng.random() < 0.5
    if kind is JSON_OBJECT:
        return {"a": [rng.random(), None, "é,'"], "b": {"c": False}}
    if isinstance(kind, click.Choice):
        return rng.choice(kind.choices)
    if isinstance(kind, ListOf):
        return (3, 5) if isinstance(kind.item, click.IntRange) else ("a b", "--c=d")
    if isinstance(kind, click.IntRange):
        return rng.randint(kind.min, 65535)
    if isinstance(kind, click.FloatRange):
        return kind.min + rng.uniform(0.01, 1)
    texts = ["plain", "two words", "--help", "é'\"$x"]
    paths = {FILE: Path(__file__), FOLDER: Path("/a folder"), PATH: Path("/a model.gguf")}
    return paths.get(kind, rng.choice(texts))


@pytest.mark.parametrize("role", [Role.ROUTER, Role.SHARD])
def test_a_child_gets_its_settings_exactly_and_no_secret_on_its_command_line(role, monkeypatch):
    rng = random.Random(0)
    for _ in range(30):
        values = {s.field: random_value(s, rng) for s in SETTINGS if rng.random() < 0.5}
        values |= {s.field: f"hush-{s.field}" for s in SETTINGS if s.flag.secret}
        settings = Settings(**values)
        monkeypatch.setattr(os, "environ", {"RANK": "7", "MAX_BEST_OF": "7", "HF_HOME": "/data"})
        monkeypatch.setattr(os, "environ", child_environment(settings, role))
        arguments = child_arguments(settings, role)

        assert "hush" not in " ".join(arguments)
        assert os.environ["HF_HOME"] == "/data"
        expected = {s.field: getattr(settings, s.field) for s in settings_of(role)}
        assert parse(*arguments, command=role.name.lower()) == Settings(**expected)


@pytest.mark.parametrize(
    ("role", "kind", "derived"),
    [
        (Role.ROUTER, RouterConfig, set()),
        (Role.SHARD, ShardConfig, {"device_index", "is_stored_quantised", "dry_run"}),
    ],
)
def test_each_config_field_is_a_setting_of_its_command(role, kind, derived):
    taken = {setting.field for setting in settings_of(role)}
    assert {field.name for field in fields(kind)} - taken == derived


@pytest.mark.parametrize(
    "arguments",
    [
        "--port 70000",
        "--num-shard 0",
        "--dtype int4",
        "--shard-timeout nan",
        "--rope-factor inf",
        "--cuda-memory-fraction 1.5",
        "--cuda-graphs 1,x",
        "--chat-template /no/such/file",
    ],
)
def test_a_bad_value_is_named_with_its_flag(arguments):
    with pytest.raises(click.BadParameter) as error:
        parse(*arguments.split())
    flag, value = arguments.split()
    assert flag in error.value.format_message()
    assert value.split(",")[-1] in error.value.format_message()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"quantize": "int3"}, "--quantize int3 is not supported.*int8, int4, awq"),
        ({"arithmetic": "bfloat16", "dtype": "float32"}, "--dtype float32 never rounds"),
        ({"kv_cache_dtype": "int4"}, "--kv-cache-dtype int4 is not supported.*int8, fp8_e4m3fn"),
        ({"max_input_tokens": 1, "max_input_length": 1}, "give only one"),
        ({"disk_cache": Path("cache"), "prefix_caching": False}, "--disk-cache keeps the prefixes"),
        ({"port": 65535}, "give --grpc-port"),
        ({"port": 80, "grpc_port": 80}, "must differ"),
        ({"tls_cert": Path("cert")}, "--tls-key"),
        ({"shard_tls_key": Path("key")}, "--shard-tls-cert"),
        ({"api_key": ""}, "--api-key must be"),
        ({"shard_secret": "secret\n"}, "--shard-secret must be"),
    ],
)
def test_refusals(values, message):
    with pytest.raises(LaunchError, match=message):
        checks.validate_and_complete(Settings(**values))


@pytest.mark.parametrize(
    ("values", "implied"),
    [
        ({"port": 80}, {"grpc_port": 81}),
        ({"port": 0}, {"grpc_port": 0}),
        ({"kv_cache_dtype": "fp8"}, {"kv_cache_dtype": "fp8_e4m3fn"}),
        ({"kv_cache_dtype": "auto"}, {"kv_cache_dtype": None}),
        ({"max_input_length": 9}, {"max_input_tokens": 9}),
        ({"rope_factor": 2}, {"rope_scaling": "linear", "rope_factor": 2}),
        ({"rope_scaling": "dynamic"}, {"rope_scaling": "dynamic", "rope_factor": 1}),
        ({"hostname": "localhost"}, {"hostname": "127.0.0.1"}),
        ({"hostname": "[::1]"}, {"hostname": "::1"}),
    ],
)
def test_implied_settings(values, implied):
    completed = checks.validate_and_complete(Settings(**values))
    assert {name: getattr(completed, name) for name in implied} == implied


def test_under_torchrun_each_rank_of_a_host_has_its_own_port(monkeypatch):
    environ = {"RANK": "3", "LOCAL_RANK": "1", "WORLD_SIZE": "4", "TORCHELASTIC_RUN_ID": "none"}
    for name, value in (environ | {"SHOAL_SHARD_SECRET": "secret"}).items():
        monkeypatch.setenv(name, value)
    settings = parse("--model-path", "/model", "--device", "cpu", command="shard")
    config = shard_config(settings, environ)
    assert (config.rank, config.world_size) == (3, 4)
    assert (config.listen, config.rendezvous) == ("0.0.0.0:3101", "env://")


@pytest.mark.parametrize(
    ("listen", "address"),
    [("host", "host:3101"), ("host:9", "host:9"), ("::", "[::]:3101"), ("unix:/s", "unix:/s")],
)
def test_a_shard_started_by_hand(listen, address):
    settings = replace(BY_HAND, rank=1, world_size=2, listen=listen, cuda_graphs=(0,))
    config = shard_config(settings, {})
    assert (config.listen, config.rendezvous) == (address, "tcp://localhost:29500")
    assert config.cuda_graphs == ()


def test_mistakes_by_hand_are_refused():
    with pytest.raises(LaunchError, match="needs a secret"):
        shard_config(replace(BY_HAND, shard_secret=None), {})
    with pytest.raises(LaunchError, match="needs a secret"):
        router_config(replace(BY_HAND, shard_secret=None, shards=("host:1",)))
    with pytest.raises(LaunchError, match="ranks count from 0"):
        shard_config(replace(BY_HAND, rank=1), {})
    with pytest.raises(LaunchError, match="--shard HOST:PORT"):
        router_config(BY_HAND)
    with pytest.raises(LaunchError, match="--shard host is no address"):
        router_config(replace(BY_HAND, shards=("host",)))


def test_the_flag_reference_is_current():
    page = ROOT / "docs" / "flags.md"
    assert page.read_text() == reference.render(), reference.__doc__


def test_help_and_version():
    assert "--max-shard-restarts" in CliRunner().invoke(tgi_launcher, ["-h"]).output
    for program in (shoal, tgi_launcher):
        assert ", version " in CliRunner().invoke(program, ["--version"]).output


@pytest.mark.parametrize("name", ["serve", "generate"])
def test_help_imports_nothing_heavy(name):
    command = [sys.executable, "-X", "importtime", "-m", "shoal_launcher", name, "--help"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "click" in imported
    assert not imported & {"torch", "transformers", "grpc", "huggingface_hub", "numpy", "fastapi"}
    assert not imported & {"google.protobuf", "pydantic"}
