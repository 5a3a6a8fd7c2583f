"""`shoal batch` against a tuned concurrent client, and against sending prompts one by one.

    python -m benchmarks.batch_speed [--prompts 1200] [--server HOST:PORT]

The tuned client is as light as a Python one can be: bare gRPC calls from N coroutines, with no
file to read or write, at the best of several N. `shoal batch` is timed as a whole process. One by
one, the rate does not depend on the list's length, so only a sample is sent. No prompt repeats.

Fails unless `shoal batch` reaches 0.9 times the first and 3 times the second.
"""

import argparse
import asyncio
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc

from shoal._bench.workloads import Workload
from shoal_launcher.processes.child import shoal_command
from shoal_launcher.processes.local import local_server
from shoal_proto import generation_pb2 as pb
from shoal_proto.generation_pb2_grpc import GenerationStub

PROMPT_TOKENS, NEW_TOKENS = (4, 12), 8


def new_prompts(count):
    workload = Workload("short", 1, count, PROMPT_TOKENS, (NEW_TOKENS, NEW_TOKENS))
    return [body["prompt"].strip() for body in workload.bodies()]


async def by_grpc(address, prompts, workers):
    pending = iter(prompts)
    parameters = pb.Parameters(max_new_tokens=NEW_TOKENS, ignore_eos=True)

    async def worker(stub):
        for prompt in pending:
            request = pb.GenerateRequest(prompt=prompt, parameters=parameters)
            response = await stub.Generate(request, timeout=600)
            assert response.generated_tokens == NEW_TOKENS

    async with grpc.aio.insecure_channel(address) as channel:
        started = time.perf_counter()
        await asyncio.gather(*(worker(GenerationStub(channel)) for _ in range(workers)))
        return len(prompts) / (time.perf_counter() - started)


def by_command(address, prompts):
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.txt"), Path(folder, "out.jsonl")
        source.write_text("\n".join(prompts))
        command = [*shoal_command(), "batch", source, "--output", output, "--server", address]
        flags = ["--max-new-tokens", str(NEW_TOKENS), "--ignore-eos"]
        started = time.perf_counter()
        subprocess.run([*command, *flags], check=True)
        seconds = time.perf_counter() - started
        assert output.read_text().count(f'"generated_tokens": {NEW_TOKENS},') == len(prompts)
    return len(prompts) / seconds


def show(name, rate):
    print(f"{name:<24}{rate:8.1f} prompts/s{rate * NEW_TOKENS:8.0f} new tokens/s", flush=True)
    return rate


async def compare(address, options):
    """The clients take turns, so that drift in the machine's speed affects them equally."""

    async def direct(count, workers):
        return show(f"{workers} at once", await by_grpc(address, new_prompts(count), workers))

    await by_grpc(address, new_prompts(8), 8)  # warms up
    tries = {int(n): await direct(options.prompts // 3, int(n)) for n in options.workers.split(",")}
    over_tuned, over_alone = [], []
    for _ in range(options.rounds):
        tuned = await direct(options.prompts, max(tries, key=tries.get))
        prompts = new_prompts(options.prompts)
        batch = show("shoal batch", await asyncio.to_thread(by_command, address, prompts))
        over_tuned.append(batch / tuned)
        over_alone.append(batch / await direct(options.one_by_one, 1))
    return statistics.median(over_tuned), statistics.median(over_alone)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=1200)
    parser.add_argument("--one-by-one", type=int, default=60, help="how many to send singly")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workers", default="32,64,128", help="the values of N to try")
    parser.add_argument("--server", help="a running server's gRPC address; else one is started")
    parser.add_argument("--model-id", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        own = local_server(["--model-id", options.model_id])
        address = options.server or stack.enter_context(own).grpc
        over_tuned, over_alone = asyncio.run(compare(address, options))
    print(
        f"shoal batch: {over_tuned:.2f} times the tuned client, {over_alone:.1f} times one by one"
    )
    if over_tuned < 0.9 or over_alone < 3:
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
