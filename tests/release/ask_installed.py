"""Serves a model from an installed Shoal, and asks it over HTTP and gRPC.

.ci/check-wheel runs this with a new environment's Python, so it imports only what a user has.
Its arguments go to `shoal serve`.
"""

import json
import subprocess
import sys
import urllib.request
from importlib import resources
from pathlib import Path

from shoal import Client
from shoal_launcher.processes.local import local_server

PACKAGES = ("shoal", "shoal_launcher", "shoal_proto", "shoal_router", "shoal_shard")
PROGRAMS = Path(sys.prefix, "bin")
PROMPT = "The capital of France is"


def check_files():
    for package in PACKAGES:
        marker = Path(str(resources.files(package)), "py.typed")
        assert marker.is_relative_to(sys.prefix), f"{package} is outside the environment: {marker}"
        assert marker.is_file(), f"{marker} is missing"
    assert (resources.files("shoal_proto") / "generation.proto").is_file()
    subprocess.run([PROGRAMS / "text-generation-launcher", "--version"], check=True, timeout=60)


def over_http(url):
    body = json.dumps({"inputs": PROMPT, "parameters": {"max_new_tokens": 4}}).encode()
    request = urllib.request.Request(f"{url}/generate", body, {"Content-Type": "application/json"})
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(request, timeout=60) as response:
        return json.load(response)["generated_text"]


def from_the_terminal(address):
    command = [PROGRAMS / "shoal", "generate", PROMPT, "--max-new-tokens", "4", "--server", address]
    said = subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True, timeout=60)
    return said.removesuffix("\n")


def main():
    check_files()
    flags = ["--model-id", "HuggingFaceTB/SmolLM2-135M-Instruct", *sys.argv[1:]]
    with local_server(flags) as server, Client(server.grpc, timeout=60) as client:
        text = client.generate(PROMPT, max_new_tokens=4).text
        assert "Paris" in text, text
        assert over_http(server.http) == from_the_terminal(server.grpc) == text
        assert client.generate(PROMPT, regex="yes|no").text in ("yes", "no")
        assert client.chat([{"role": "user", "content": "Hi"}], max_new_tokens=4).text
        info = client.info()
    version = sys.version.split()[0]
    print(f"Python {version}, {info.backend} on {info.device}: {text!r} over HTTP and gRPC")


if __name__ == "__main__":
    main()
