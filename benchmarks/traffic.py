"""The bytes that a worker sends for each edge that it trains, with 4,096 edges in its step.

python -m benchmarks.traffic DATA

`bench` counts them in a job of eight workers, and from the schedule for any number.
"""

import argparse
from typing import Any

from benchmarks.common import DISTKGE, flags, run_json, table

WORK = {"dim": 100, "device": "cpu", "threads": 1}


def bench(data: str, workers: int, *words: Any) -> dict[str, Any]:
    options = flags({**WORK, "batch_size": 4096 * workers})
    return run_json(*DISTKGE, "bench", data, *options, *words, "--json")


def row(data: str, workers: int) -> list[str]:
    (counted,) = bench(data, workers, "--link", "100Gbit", "--nodes", workers)["forecasts"]
    sent = ""
    if workers == 8:
        found = bench(data, workers, "--workers", workers)
        sent = f"{found['bytes_sent_per_epoch'] * workers / found['graph']['train']:,.0f}"
    return [str(workers), f"{counted['bytes_per_edge']:,.0f}", sent]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    given = parser.parse_args()
    header = "Workers", "Bytes an edge, from the schedule", "Sent by the busiest"
    table(header, (row(given.data, n) for n in (8, 64)))
