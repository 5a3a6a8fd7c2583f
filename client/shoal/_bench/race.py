"""Gives each server the same requests in turn, round by round, and reduces the timings."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from itertools import pairwise
from statistics import median, quantiles

from shoal._bench.driver import Answer, Body, Server, run_round, with_model
from shoal._bench.workloads import WARM_UP, Workload

_SPECIAL_TOKENS = 2  # a tokenizer may add this many to a prompt


@dataclass(frozen=True)
class Figures:
    tokens_per_second: float  # generated, over wall time with prefill
    first_token_ms: float
    first_token_p99_ms: float
    gap_ms: float | None  # None if no answer had two tokens
    gap_p99_ms: float | None
    request_ms: float


@dataclass(frozen=True)
class Result:
    workload: Workload
    server: Server
    rounds: list[Figures]
    ratio: float  # the first server's speed over this one's: the median of the rounds' ratios

    @property
    def median(self) -> Figures:
        columns = {f.name: [asdict(r)[f.name] for r in self.rounds] for f in fields(Figures)}
        medians = {name: None if None in row else median(row) for name, row in columns.items()}
        return Figures(**medians)  # type: ignore[arg-type]


def race(
    servers: Sequence[Server],
    workloads: Sequence[Workload],
    rounds: int,
    note: Callable[[str], None],
) -> Iterator[Result]:
    servers = [with_model(server) for server in servers]
    for server in servers:
        bodies = WARM_UP.bodies()
        _, answers = run_round(server, bodies, WARM_UP.clients)
        if warning := _check_prompt_size(bodies[0], answers[0]):
            note(f"Warning: {server.name} {warning}")
    for workload in workloads:
        measured: dict[Server, list[Figures]] = {server: [] for server in servers}
        for number in range(1, rounds + 1):
            bodies = workload.bodies()
            for server in servers:
                figures = summarise(*run_round(server, bodies, workload.clients))
                measured[server].append(figures)
                note(
                    f"{workload.name} x{workload.clients}, round {number} of {rounds}: "
                    f"{server.name} {figures.tokens_per_second:,.1f} tokens/s"
                )
        for server, own in measured.items():
            pairs = zip(measured[servers[0]], own, strict=True)
            ratio = median(a.tokens_per_second / b.tokens_per_second for a, b in pairs)
            yield Result(workload, server, own, ratio)


def summarise(seconds: float, answers: Sequence[Answer]) -> Figures:
    firsts = [1e3 * answer.arrivals[0] for answer in answers]
    gaps = [1e3 * (b - a) for answer in answers for a, b in pairwise(answer.arrivals)]
    return Figures(
        tokens_per_second=sum(answer.new_tokens for answer in answers) / seconds,
        first_token_ms=median(firsts),
        first_token_p99_ms=_p99(firsts),
        gap_ms=median(gaps) if gaps else None,
        gap_p99_ms=_p99(gaps) if gaps else None,
        request_ms=median(1e3 * answer.arrivals[-1] for answer in answers),
    )


def _p99(values: list[float]) -> float:
    return quantiles(values, n=100, method="inclusive")[-1] if len(values) > 1 else values[0]


def _check_prompt_size(body: Body, answer: Answer) -> str | None:
    meant = len(body["prompt"].split())
    if answer.prompt_tokens is None or 0 <= answer.prompt_tokens - meant <= _SPECIAL_TOKENS:
        return None
    return f"made {answer.prompt_tokens} tokens of {meant} words, so prompt sizes are not as stated"
