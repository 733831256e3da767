"""The bytes that a worker sends for each edge that it trains, as `bench` counts them.

python -m benchmarks.traffic DATA
"""

import argparse

from benchmarks.common import DISTKGE, flags, run_json, table

WORK = {"dim": 100, "batch_size": 32_768, "device": "cpu", "threads": 1}


def row(data: str, workers: int) -> list[str]:
    found = run_json(*DISTKGE, "bench", data, *flags({**WORK, "workers": workers}), "--json")
    each = found["bytes_sent_per_epoch"] * workers / found["graph"]["train"]
    return [str(workers), f"{each:,.0f}", f"{found['padding']:.0%}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    given = parser.parse_args()
    table(["Workers", "Bytes an edge", "Padding"], (row(given.data, n) for n in (2, 8)))
