"""Parses the flags of `shoal serve`."""

from pathlib import Path

from shoal_launcher.cli import shoal
from shoal_launcher.commands.serve import tgi_launcher
from shoal_launcher.settings.declarations import Settings

# Every flag of TGI 3.3.6's launcher, with a value that TGI accepts.
TGI_FLAGS = {
    "model-id": "org/model", "revision": "v1", "validation-workers": "3", "sharded": "true",
    "num-shard": "2", "quantize": "gptq", "speculate": "2", "dtype": "float16",
    "kv-cache-dtype": "fp8_e5m2", "trust-remote-code": None, "max-concurrent-requests": "9",
    "max-best-of": "3", "max-stop-sequences": "9", "max-top-n-tokens": "9",
    "max-input-tokens": "9", "max-input-length": "9", "max-total-tokens": "99",
    "waiting-served-ratio": "1.2", "max-batch-prefill-tokens": "99",
    "max-batch-total-tokens": "999", "max-waiting-tokens": "9", "max-batch-size": "9",
    "cuda-graphs": "0", "hostname": "10.0.0.1", "port": "80", "prometheus-port": "9000",
    "shard-uds-path": "/tmp/tgi", "master-addr": "host", "master-port": "9",
    "huggingface-hub-cache": "/data", "weights-cache-override": "/data",
    "disable-custom-kernels": None, "cuda-memory-fraction": "0.5", "rope-scaling": "dynamic",
    "rope-factor": "2", "json-output": None, "otlp-endpoint": "host:4317",
    "otlp-service-name": "name", "cors-allow-origin": "https://a.example", "api-key": "key",
    "watermark-gamma": "0.25", "watermark-delta": "1", "ngrok": None, "ngrok-authtoken": "token",
    "ngrok-edge": "edge", "tokenizer-config-path": __file__, "disable-grammar-support": None,
    "max-client-batch-size": "9", "lora-adapters": "a,b=/b", "usage-stats": "off",
    "payload-limit": "99", "enable-prefill-logprobs": None, "graceful-termination-timeout": "9",
}  # fmt: skip


def parse(*arguments, command="serve"):
    command = shoal.commands.get(command, tgi_launcher)
    return Settings(**command.make_context("shoal", list(arguments)).params)


BY_HAND = Settings(model_path=Path("/model"), device="cpu", shard_secret="secret", port=0)
