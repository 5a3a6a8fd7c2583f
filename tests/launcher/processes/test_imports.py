import subprocess
import sys


def modules_of(command):
    program = f"import sys, shoal_launcher.cli as c; c.shoal.commands[{command!r}]"
    arguments = [sys.executable, "-c", f"{program}; print(*sys.modules)"]
    return set(subprocess.run(arguments, capture_output=True, text=True).stdout.split())


def test_the_launcher_imports_no_slow_library_before_it_starts_its_children():
    modules = modules_of("serve")
    assert "shoal_launcher.commands.serve" in modules
    assert not modules & {"numpy", "torch", "transformers", "huggingface_hub", "grpc", "pydantic"}


def test_a_command_that_calls_a_server_imports_none_of_the_servers_settings():
    modules = modules_of("batch")
    assert "shoal_launcher.commands.batch" in modules
    assert "shoal_launcher.settings.declarations" not in modules
