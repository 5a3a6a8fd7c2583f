"""What `--quantize int8` costs in perplexity, measured through the server.

    python -m benchmarks.perplexity [--model-id M] [--text FILE] [--tokens N]

The default text is the prose of the Python language reference, which ships with Python. It is
scored in separate windows of 1,000 tokens. Exits non-zero if perplexity rises by 1% or more.
"""

import argparse
import math
import statistics
import sys
from pathlib import Path
from pydoc_data.topics import topics

from tests.e2e.harness import SMOLLM, serve

WINDOW = 1000


def perplexity(text: str, tokens: int, *flags: str) -> float:
    with serve(*flags) as server:
        spans = server.http.post("/tokenize", json={"inputs": text[: 8 * tokens]})
        ids = [span["id"] for span in spans.raise_for_status().json()]
        if len(ids) < tokens:
            sys.exit(f"The text has {len(ids)} tokens, and {tokens} were asked for")
        logprobs = []
        for start in range(0, tokens, WINDOW):
            body = {"prompt": ids[start : start + WINDOW], "echo": True, "logprobs": 0}
            answer = server.http.post("/v1/completions", json=body | {"max_tokens": 0})
            logprobs += answer.raise_for_status().json()["choices"][0]["logprobs"][
                "token_logprobs"
            ][1:]
    return math.exp(-statistics.fmean(logprobs))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-id", default=SMOLLM)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--tokens", type=int, default=20_000)
    options = parser.parse_args()
    text = options.text.read_text() if options.text else " ".join(" ".join(topics.values()).split())
    model = ("--model-id", options.model_id)
    exact = perplexity(text, options.tokens, *model)
    quantised = perplexity(text, options.tokens, *model, "--quantize", "int8")
    rise = quantised / exact - 1
    print(f"perplexity {exact:.3f}; with int8 {quantised:.3f} ({rise:+.2%})")
    return 0 if rise < 0.01 else 1


if __name__ == "__main__":
    sys.exit(main())
