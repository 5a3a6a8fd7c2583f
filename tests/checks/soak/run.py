"""The soak's traffic, which comes in rounds, and its checks, which the idle server gets."""

import asyncio
import gc
import random
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil

from shoal import OverloadedError
from tests.checks.soak import adapters, agents, texts
from tests.checks.soak.clients import ADAPTER_SLOTS, Answer, connect
from tests.checks.soak.model import Model
from tests.support.e2e.harness import Command, serve

CLIENTS, REQUEST_SLOTS = 20, 16
HUNG_SECONDS, HUNG_ALONE_SECONDS = 120, 30
SETTLE_SECONDS = 10
REPLAYS_OF_EACH_KIND = 40
MAX_GROWTH_MB = 8  # for each process, over the second half

# How often a client takes each kind of turn.
WEIGHTS = {
    texts.stream: 6,
    texts.many: 1,
    texts.grammar: 2,
    texts.long_prompt: 1,
    texts.long_answer: 2,
    texts.disconnect: 2,
    texts.deadline: 2,
    texts.slow_reader: 1,
    texts.invalid: 3,
    agents.agent: 6,
    adapters.adapter: 2,
}
IDLE_GAUGES = (
    "shoal_kv_blocks_used",
    "shoal_requests_open",
    "shoal_background_waiting",
    "tgi_queue_size",
    "tgi_batch_current_size",
)


@dataclass(frozen=True)
class Usage:
    megabytes: float
    descriptors: int

    @classmethod
    def of(cls, pid: int) -> "Usage":
        process = psutil.Process(pid)
        return cls(process.memory_info().rss / 1e6, process.num_fds())


def growth_of(usage: list[dict[str, Usage]]) -> Iterator[str]:
    """A complaint for each process that leaked, given what they held after each round."""
    first, middle, last = usage[0], usage[len(usage) // 2 - 1], usage[-1]
    for name in last:
        if (growth := last[name].megabytes - middle[name].megabytes) > MAX_GROWTH_MB:
            yield f"{name} grew {growth:.1f} MB in the second half"
        if (opened := last[name].descriptors - first[name].descriptors) > 0:
            yield f"{name} has {opened} more descriptors than after round 1"


class Soak:
    def __init__(self, server: Command, model: Model, seed: int) -> None:
        self.server, self.model = server, model
        self.weights = WEIGHTS | ({} if model.adapters else {adapters.adapter: 0})
        self.rng = random.Random(seed)
        self.faults: list[str] = []
        self.ended: Counter[str] = Counter()
        self.answers: defaultdict[str, list[Answer]] = defaultdict(list)
        self.request_ids: list[str] = []
        self.usage: list[dict[str, Usage]] = []  # after each round, by process
        self.kills = 0

    def expect(self, condition: object, complaint: str) -> None:
        if not condition:
            self.faults.append(complaint)
            print(f"FAULT: {complaint}", flush=True)

    async def run_round(self, seconds: float, *, kill: bool = False) -> None:
        """With `kill`, one shard is killed in the first half of the round."""

        async def call(kind: Callable[..., Awaitable[list[Answer]]], rng: random.Random) -> None:
            try:
                answers = await asyncio.wait_for(kind(clients, rng), HUNG_SECONDS)
            except OverloadedError:
                self.ended["overloaded"] += 1
                await asyncio.sleep(rng.uniform(0.5, 2))
            except Exception as error:
                self.expect(False, f"{kind.__name__}: {error!r}")
            else:
                self.ended[kind.__name__] += 1
                self.answers[kind.__name__] += answers

        async def client(rng: random.Random) -> None:
            await asyncio.sleep(0.5)  # lets `crowd` take its request slots first
            while time.monotonic() < end and not self.faults:
                await call(*rng.choices(list(self.weights), list(self.weights.values())), rng)

        async def kill_a_shard() -> None:
            await asyncio.sleep(self.rng.uniform(0.2, 0.5) * seconds)
            psutil.Process(self.rng.choice(self.server.shard_pids)).kill()
            self.kills += 1

        end = time.monotonic() + seconds
        async with connect(self.server, self.model) as clients:
            await asyncio.gather(
                *([kill_a_shard()] if kill else []),
                call(texts.crowd, random.Random(self.rng.random())),
                *(client(random.Random(self.rng.random())) for _ in range(CLIENTS)),
            )
            self.request_ids += clients.request_ids

    def inspect_idle(self) -> None:
        """Checks that the idle server holds no resources, and counted each request's end once."""
        deadline = time.monotonic() + SETTLE_SECONDS
        gc.collect()  # a closed gRPC channel stays connected until its failed calls are collected
        time.sleep(0.5)  # for the server to see the connections close
        while (held := self._held()) and time.monotonic() < deadline:
            time.sleep(0.1)
        self.expect(not held, f"the idle server still has {held}")
        pids = {"launcher": self.server.pid, "router": self.server.router_pid}
        pids |= {f"shard {rank}": pid for rank, pid in enumerate(self.server.shard_pids)}
        self.usage.append({name: Usage.of(pid) for name, pid in pids.items()})

    def _held(self) -> dict[str, float]:
        metric = self.server.metric
        held = {name: metric(name) for name in IDLE_GAUGES}
        ended = metric("tgi_request_success") + metric("tgi_request_failure")
        held["requests begun less ended"] = metric("tgi_request_count") - ended
        held["adapters"] = len(self.server.http.get("/v1/models").json()["data"]) - 1
        return {name: value for name, value in held.items() if value}

    async def replay_alone(self) -> int:
        """Repeats a sample of the requests one by one, with new salts to avoid the prefix cache."""
        chosen = [
            answer
            for answers in self.answers.values()
            for answer in self.rng.sample(answers, min(len(answers), REPLAYS_OF_EACH_KIND))
        ]
        async with connect(self.server, self.model) as clients:
            for number, answer in enumerate(chosen):
                salted = answer.parameters | {"cache_salt": f"alone {number}"}
                async with asyncio.timeout(HUNG_ALONE_SECONDS):
                    alone = await answer.ask(clients, answer.prompt, salted)
                self.expect(alone == answer.content, f"{answer} differs when alone: {alone}")
        return len(chosen)

    def check_log(self) -> None:
        records = self.server.records
        endings = Counter(
            record["request_id"] for record in records if "generated tokens" in record["message"]
        )
        wrong = [id for id in {*endings, *self.request_ids} if endings[id] != 1]
        self.expect(not wrong, f"these calls did not end exactly once in the log: {wrong[:5]}")
        errors = [record for record in records if record["level"].lower() == "error"]
        self.expect(len(errors) <= 2 * self.kills, f"the log has errors: {errors[:6]}")
        restarts = self.server.metric("shoal_shard_restarts_total")
        self.expect(restarts == self.kills, f"{self.kills} kills caused {restarts:.0f} restarts")

    def check_flat(self) -> None:
        """No shard may have been killed in the second half."""
        for complaint in growth_of(self.usage):
            self.expect(False, complaint)

    def check_coverage(self) -> None:
        """Checks that the run had every kind of client and of reply, and strained the cache."""
        met = {x.__name__: self.ended[x.__name__] for x, weight in self.weights.items() if weight}
        turns = self.answers[agents.agent.__name__]
        met["tool results"] = sum(bool(turn.prompt.earlier) for turn in turns)
        if self.model.reasons:
            met["reasoned calls"] = sum(
                bool(x.content.reasoning and x.content.calls) for x in turns
            )
        if self.model.has_vision:
            met["pictures"] = sum(len(turn.prompt.pictures) for turn in turns)
        met["overloaded"] = self.ended["overloaded"]
        for name in ("preemptions", "prefix_hit_tokens", "draft_tokens"):
            met[name] = int(self.server.metric(f"shoal_{name}_total"))
        met["dropped"] = int(self.server.metric("tgi_request_failure", err="dropped"))
        print(", ".join(f"{name} {count:,}" for name, count in met.items()))
        missed = [name for name, count in met.items() if not count]
        self.expect(not missed, f"the run had no {' or '.join(missed)}: give it more --minutes")


@contextmanager
def soak_of(model: Model, seed: int, kills: int) -> Iterator[Soak]:
    """Serves the model on two shards, with small caches and few request slots."""
    flags = [*model.flags, "--num-shard", 2, "--speculate", 2, "--json-output"]
    flags += ["--max-concurrent-requests", REQUEST_SLOTS, "--max-shard-restarts", kills]
    flags += ["--max-batch-total-tokens", texts.KV_TOKENS]
    flags += ["--max-total-tokens", texts.MAX_TOTAL_TOKENS]
    flags += ["--max-loras", ADAPTER_SLOTS] if model.adapters else []
    flags += ["--disk-cache-gb", 0.02]  # which overflows too
    with tempfile.TemporaryDirectory() as folder, serve(*flags, "--disk-cache", folder) as server:
        yield Soak(server, model, seed)
