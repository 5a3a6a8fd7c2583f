"""Peak memory of `shoal batch` as its input grows, against a stand-in server.

    python -m benchmarks.batch_memory [--rows 10000,100000] [--format jsonl]

Fails if the longest input needs 10% more than the shortest.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from shoal_launcher.processes.child import shoal_command

PROMPT = "Summarise this review in one line. " + "It arrived early and works as described. " * 4
# For each format: the header, a function that writes a row, and the footer.
FORMS = {
    "jsonl": ("", lambda id: json.dumps({"id": id, "prompt": PROMPT}) + "\n", ""),
    "json": ("[", lambda id: json.dumps({"id": id, "prompt": PROMPT}) + ",", "]"),
    "csv": ("id,prompt\n", lambda id: f"{id},{PROMPT}\n", ""),
}


def write_input(path, rows):
    first, row, last = FORMS[path.suffix[1:]]
    with path.open("w") as file:
        file.write(first)
        file.writelines(row(f"review-{number}") for number in range(rows))
        file.write(last)


def peak_megabytes(command):
    process = subprocess.Popen(command, stderr=subprocess.PIPE)
    said = process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(said.decode())
    return usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def measure(address, rows, form):
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, f"in.{form}"), Path(folder, "out.jsonl")
        write_input(source, rows)
        command = [*shoal_command(), "batch", source, "--output", output, "--server", address]
        started = time.perf_counter()
        fresh = peak_megabytes(command)
        rate = rows / (time.perf_counter() - started)
        os.truncate(output, output.stat().st_size - 1000)
        resumed = peak_megabytes(command)
        size = source.stat().st_size / 1e6
    print(
        f"{rows:>9,} rows ({size:.0f} MB): {fresh:.1f} MB, resuming {resumed:.1f} MB, "
        f"{rate:,.0f} rows/s",
        flush=True,
    )
    return max(fresh, resumed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", default="10000,100000")
    parser.add_argument("--format", choices=FORMS, default="jsonl")
    options = parser.parse_args()
    with subprocess.Popen(
        [sys.executable, "-m", "tests.client.stand_in"],
        cwd=Path(__file__).parents[1],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        address = server.stdout.readline().strip()
        peaks = [measure(address, int(rows), options.format) for rows in options.rows.split(",")]
    if peaks[-1] > 1.1 * peaks[0]:
        sys.exit("Memory is not flat.")


if __name__ == "__main__":
    main()
