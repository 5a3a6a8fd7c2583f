"""Each feature through each interface, against the time that the engine spends on the same calls.

    python -m benchmarks.interfaces [--rounds N] [--only WORD] [-- FLAGS]

The engine's time is that of its steps, by /metrics, so the host's drift cancels. The *gap* is what
the caller waits beyond that: the client, the transport, validation, tokenising, and the scheduling
between steps. Inputs are passages of Python's language reference, new for each call.
"""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from benchmarks.several_models import MODELS
from benchmarks.support.server import Server
from benchmarks.support.timing import seconds_of
from shoal import Client
from shoal_launcher.processes.child import shoal_command
from shoal_launcher.processes.local import local_server

TARGET_GAP = 0.15
WORDS = [word for word in " ".join(topics.values()).split() if word.strip(".,").isalpha()]
CHAT, EMBEDDER, _ = MODELS
SCHEMA: dict[str, Any] = {
    "type": "object",
    "properties": {"topic": {"type": "string"}, "points": {"type": "array"}},
    "required": ["topic", "points"],
}


@dataclass(frozen=True)
class Size:
    name: str
    words: int  # in a prompt
    tokens: int  # in an answer
    items: int  # in a list
    rows: int  # in a file
    tool_count: int

    def text(self, words: int | None = None) -> str:
        count = words or self.words
        first = random.randrange(len(WORDS) - count)
        return " ".join(WORDS[first : first + count])

    def chat(self) -> list[dict[str, Any]]:
        return [{"role": "user", "content": f"{self.text()}\n\nExplain this at length."}]

    def tools(self) -> list[dict[str, Any]]:
        """The same in each call, as an agent's are."""
        fields = [{f"note_{index}": {"type": "string"}} for index in range(self.tool_count)]
        schemas = [SCHEMA | {"properties": SCHEMA["properties"] | each} for each in fields]
        return [
            {"type": "function", "function": {"name": f"summarise_{index}", "parameters": schema}}
            for index, schema in enumerate(schemas)
        ]

    def texts(self, count: int | None = None) -> list[str]:
        return [self.text(random.randint(5, 80)) for _ in range(count or self.items)]


SIZES = Size("small", 12, 16, 1, 10, 1), Size("large", 600, 128, 128, 1000, 30)
Calls = Iterator[tuple[str, Callable[[], object]]]


def http_calls(server: Server, size: Size) -> Calls:
    def post(route: str, **body: object) -> Callable[[], object]:
        return lambda: server.http.post(route, json=body).raise_for_status().text

    for stream in (False, True):
        named = partial("{}, {}".format, "streamed" if stream else "whole")
        parameters = {"max_new_tokens": size.tokens, "details": True}
        route = "/generate_stream" if stream else "/generate"
        yield named("TGI"), post(route, inputs=size.text(), parameters=parameters)
        ask = partial(post, model=CHAT, stream=stream)
        limited = partial(ask, max_tokens=size.tokens)
        yield named("completions"), limited("/v1/completions", prompt=size.text())
        yield named("chat"), limited("/v1/chat/completions", messages=size.chat())
        yield named("Messages"), limited("/v1/messages", messages=size.chat())
        limit = {"max_output_tokens": size.tokens}
        yield named("Responses"), ask("/v1/responses", input=size.chat(), **limit)
        limit = {"num_predict": size.tokens}
        yield named("Ollama"), ask("/api/chat", messages=size.chat(), options=limit)
    chat = partial(post, "/v1/chat/completions", max_tokens=size.tokens, stream=True)
    schema = {"type": "json_schema", "json_schema": {"name": "summary", "schema": SCHEMA}}
    yield "schema, chat", chat(messages=size.chat(), response_format=schema)
    yield "tools, chat", chat(messages=size.chat(), tools=size.tools(), tool_choice="required")
    yield "logprobs, chat", chat(messages=size.chat(), logprobs=True, top_logprobs=5)
    yield "4 choices, chat", chat(messages=size.chat(), n=4, temperature=1)
    question = {"type": "predicate", "instructions": "Is this about classes?"}
    yield "decide, OpenAI", post("/v1/decisions", input=size.text(), questions=[question])
    yield "embed, OpenAI", post("/v1/embeddings", input=size.texts())
    yield "embed, TEI", post("/embed", inputs=size.texts())
    yield "embed, Ollama", post("/api/embed", model=EMBEDDER, input=size.texts())
    yield "rerank, Cohere", post("/v1/rerank", query=size.text(8), documents=size.texts())


def client_calls(client: Client, size: Size) -> Calls:
    limit: dict[str, Any] = {"max_new_tokens": size.tokens}
    yield "whole, client", partial(client.generate, size.text(), **limit)
    yield "streamed, client", partial(list, client.stream(size.chat(), **limit))
    yield "schema, client", partial(client.chat, size.chat(), json_schema=SCHEMA, **limit)
    yield "list, client", partial(list, client.generate_many(size.texts(), max_new_tokens=4))
    yield "decide, client", partial(client.decide, size.text(), ["Is this about classes?"])
    yield "embed, client", partial(client.embed, size.texts())
    yield "rerank, client", partial(client.rerank, size.text(8), size.texts())


def batch_calls(address: str, size: Size) -> Calls:
    """The whole command, its start included."""
    for task, rows, flags in (
        ("generate", max(10, size.rows // 4), ["--max-new-tokens", "8"]),
        ("embed", size.rows, ["--task", "embed"]),
    ):
        with tempfile.TemporaryDirectory() as folder:
            source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
            source.write_text("\n".join(json.dumps({"prompt": text}) for text in size.texts(rows)))
            command = [*shoal_command(), "batch", source, "--output", output]
            command += ["--server", address, *flags]
            yield (
                f"{task}, batch",
                partial(subprocess.run, command, check=True, capture_output=True),
            )


def engine_seconds(server: Server) -> float:
    lines = server.http.get("/metrics").raise_for_status().text.splitlines()
    sums = (line for line in lines if line.startswith("tgi_batch_inference_duration_sum"))
    return sum(float(line.rpartition(" ")[2]) for line in sums)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="the calls with this in their names")
    parser.add_argument("flags", nargs="*")
    options = parser.parse_args()
    with local_server([*MODELS, *options.flags]) as addresses, Client(addresses.grpc) as client:
        server = Server(addresses.http)
        for size in SIZES:
            timings: dict[str, list[tuple[float, float]]] = {}
            # The first round of small calls loads the models and compiles the grammars.
            for number in range(-(size is SIZES[0]), options.rounds):
                sources = (
                    http_calls(server, size),
                    client_calls(client, size),
                    batch_calls(addresses.grpc, size),
                )
                for name, call in (x for source in sources for x in source if options.only in x[0]):
                    before, seconds = engine_seconds(server), seconds_of(call)
                    if number >= 0:
                        engine = engine_seconds(server) - before
                        timings.setdefault(name, []).append((engine, seconds - engine))
            for name, pairs in timings.items():
                engine, gap = map(statistics.median, zip(*pairs, strict=True))
                share = statistics.median(gap / engine for engine, gap in pairs)
                verdict = "MISSED" if share > TARGET_GAP else ""
                print(
                    f"{size.name} {name:22} engine {engine * 1e3:7.1f} ms, "
                    f"gap {gap * 1e3:6.1f} ms {share:6.1%} {verdict}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
