"""Speed through router and shard on one GPU, beside the card's limits and transformers.

    python -m benchmarks.gpu                              # Llama 3.1 8B's shape
    python -m benchmarks.gpu --device cpu --shape tiny    # only shows that the script works

The weights are random, and take 16 GB in the temporary folder. Nothing is downloaded.
"""

import argparse
import asyncio
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import shoal
from shoal_launcher.processes.local import local_server

BATCHES = (1, 32, 128)
PEER_SECONDS = 200  # the whole run is meant to take under 8 minutes
# For an H100: the shares of the limits, and the ratio to transformers.
TARGETS = {"decode": 0.70, "prefill": 0.55, "peer": 2.0}


@dataclass(frozen=True, kw_only=True)
class Shape:
    """A Llama in bfloat16, and the sizes at which to measure it."""

    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    vocabulary: int
    prompt: int
    new_tokens: int
    prefill: int
    probe: int  # the side of the matrices that measure the limits

    @property
    def layer_weights(self) -> int:
        attention = 2 * self.hidden * self.hidden * (self.heads + self.kv_heads) // self.heads
        return self.layers * (attention + 3 * self.hidden * self.inner)

    def decode_cost(self, batch: int) -> tuple[float, float]:
        """The bytes and operations of the average step."""
        weights = self.layer_weights + self.vocabulary * self.hidden
        attended = self.layers * self.hidden * (self.prompt + self.new_tokens / 2)
        cached = 2 * attended * self.kv_heads / self.heads
        return 2 * (weights + batch * cached), batch * (2 * weights + 4 * attended)

    @property
    def prefill_operations(self) -> float:
        attended = self.layers * self.hidden * self.prefill / 2
        return self.prefill * (2 * self.layer_weights + 4 * attended)


SHAPES = {
    "llama-8b": Shape(
        layers=32, hidden=4096, inner=14336, heads=32, kv_heads=8, vocabulary=128256,
        prompt=128, new_tokens=256, prefill=4096, probe=8192,
    ),
    "tiny": Shape(
        layers=2, hidden=64, inner=128, heads=4, kv_heads=2, vocabulary=512,
        prompt=4, new_tokens=16, prefill=256, probe=256,
    ),
}  # fmt: skip


class Limits(NamedTuple):
    card: str
    bytes_per_second: float
    operations_per_second: float


def measure_limits(shape: Shape, device: str) -> Limits:
    """The best of several tries: a sum or a copy of 2 GB, and a product of two square matrices."""
    import torch

    def fastest(work: Callable[[], object]) -> float:
        def once() -> float:
            started = time.perf_counter()
            for _ in range(10):
                work()
            torch.get_device_module(device).synchronize()
            return (time.perf_counter() - started) / 10

        return min(once() for _ in range(6))

    source, target = torch.ones(2, 8 * shape.probe**2, device=device)
    reading = source.nbytes / fastest(source.sum)
    copying = 2 * source.nbytes / fastest(lambda: target.copy_(source))
    a, b = torch.randn(2, shape.probe, shape.probe, device=device, dtype=torch.bfloat16)
    operations = 2 * shape.probe**3 / fastest(lambda: torch.nn.functional.linear(a, b))
    card = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    return Limits(card, max(reading, copying), operations)


def prepare(shape: Shape, device: str, folder: Path) -> Limits:
    """Measures the limits, then writes a random checkpoint and a tokenizer."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

    if device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("torch sees no NVIDIA GPU")
    limits = measure_limits(shape, device)
    config = LlamaConfig(
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        intermediate_size=shape.inner,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        vocab_size=shape.vocabulary,
        max_position_embeddings=2 * shape.prefill,
        eos_token_id=0,
    )
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="4GB")

    words = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words += [f"Ġ{number}" for number in range(shape.vocabulary - len(words))]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
    return limits


def prompts(shape: Shape, count: int, length: int) -> list[list[int]]:
    """New ones each time, so that no prefix is cached."""
    return [random.choices(range(1, shape.vocabulary), k=length) for _ in range(count)]


def time_transformers(shape: Shape, device: str, folder: Path) -> float:
    """Seconds for the largest batch under continuous batching, once it is warm."""
    import torch
    from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig
    from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available

    if device == "cuda" and not (is_flash_attn_2_available() or is_flash_attn_3_available()):
        print("transformers has no flash attention here, so it is not at its fastest")
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model.to(device)
    generation = GenerationConfig(max_new_tokens=shape.new_tokens, do_sample=False, eos_token_id=-1)
    # On a GPU its own defaults stand. On a CPU they would take nearly all the memory.
    sizes = {} if device == "cuda" else {"num_blocks": 2 * BATCHES[-1], "max_batch_tokens": 256}
    seconds = []
    for _ in range(2):
        started = time.perf_counter()
        results = model.generate_batch(
            prompts(shape, BATCHES[-1], shape.prompt),
            generation,
            ContinuousBatchingConfig(**sizes),
            persistent_manager=True,
        )
        seconds.append(time.perf_counter() - started)
        made = sum(len(result.generated_tokens) for result in results.values())
        if made != BATCHES[-1] * shape.new_tokens:
            raise RuntimeError(f"it made {made} of {BATCHES[-1] * shape.new_tokens} tokens")
    return min(seconds)


class Timings(NamedTuple):
    backend: str
    whole: dict[int, float]  # seconds for a batch's prompts and all its new tokens
    step: dict[int, float]
    prefill: float


async def time_shoal(shape: Shape, address: str) -> Timings:
    async with shoal.AsyncClient(address) as client:

        async def seconds(batch: int, length: int, new_tokens: int) -> float:
            tries = []
            for _ in range(3):
                calls = [
                    client.generate(ids, max_new_tokens=new_tokens, ignore_eos=True)
                    for ids in prompts(shape, batch, length)
                ]
                started = time.perf_counter()
                responses = await asyncio.gather(*calls)
                tries.append(time.perf_counter() - started)
                if {response.generated_tokens for response in responses} != {new_tokens}:
                    raise RuntimeError(f"a response did not have {new_tokens} tokens")
            return statistics.median(tries)

        whole, step = {}, {}
        for batch in BATCHES:
            first = await seconds(batch, shape.prompt, 1)
            whole[batch] = await seconds(batch, shape.prompt, shape.new_tokens)
            step[batch] = (whole[batch] - first) / (shape.new_tokens - 1)
        prefill = await seconds(1, shape.prefill, 1)
        return Timings((await client.info()).backend, whole, step, prefill)


def report(shape: Shape, limits: Limits, ours: Timings, peer: float | None) -> dict[str, float]:
    """Prints the table, and returns the figures that have targets."""
    card, bandwidth, matmul = limits
    print(f"{card}: {bandwidth / 1e9:,.0f} GB/s, {matmul / 1e12:,.2f} TFLOP/s in bfloat16")
    print(f"Path in use: {ours.backend}\n")
    print("| Workload | ms | Tokens/s | At the limit | Share |\n|---|---|---|---|---|")

    def row(name: str, tokens: int, seconds: float, least: float) -> float:
        rates = f"{tokens / seconds:,.0f} | {tokens / least:,.0f}"
        print(f"| {name} | {seconds * 1e3:.2f} | {rates} | {least / seconds:.0%} |")
        return least / seconds

    shares = []
    for batch in BATCHES:
        size, operations = shape.decode_cost(batch)
        least = max(size / bandwidth, operations / matmul)
        shares.append(row(f"decode, batch {batch}", batch, ours.step[batch], least))
    least = shape.prefill_operations / matmul
    prefill = row(f"prefill, {shape.prefill} tokens", shape.prefill, ours.prefill, least)

    tokens, whole = BATCHES[-1] * shape.new_tokens, ours.whole[BATCHES[-1]]
    theirs = f"{tokens / peer:,.0f}" if peer else "not measured"
    print(f"\nTokens/s at batch {BATCHES[-1]}, prompts included: ", end="")
    print(f"Shoal {tokens / whole:,.0f}, transformers {theirs}")
    return {"decode": shares[0], "prefill": prefill} | ({"peer": peer / whole} if peer else {})


def apart(work: Callable[..., Any], *arguments: object, timeout: float) -> Any:
    """In a process of its own, which gives all the GPU's memory back."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply_async(work, arguments).get(timeout)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--shape", choices=SHAPES, default="llama-8b")
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"  # or transformers may fetch attention kernels
    shape, device = SHAPES[options.shape], options.device

    with tempfile.TemporaryDirectory(prefix="shoal-bench-") as name:
        try:
            limits = apart(prepare, shape, device, Path(name), timeout=300)
        except (RuntimeError, OSError, multiprocessing.TimeoutError) as error:
            sys.exit(f"cannot build the model: {error!r}")
        with local_server(["--model-id", name, "--device", device, "--num-shard", "1"]) as server:
            ours = asyncio.run(time_shoal(shape, server.grpc))
        try:
            peer = apart(time_transformers, shape, device, Path(name), timeout=PEER_SECONDS)
        except Exception as error:  # Shoal's figures are still worth having
            print(f"transformers failed: {error!r}", file=sys.stderr)
            peer = None

    figures = report(shape, limits, ours, peer)
    if (device, options.shape) == ("cuda", "llama-8b"):
        for key, figure in figures.items():
            verdict = "met" if figure >= TARGETS[key] else "MISSED"
            print(f"{key}: {figure:.2f} against an H100's target of {TARGETS[key]:.2f}, {verdict}")


if __name__ == "__main__":
    main()
