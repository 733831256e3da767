"""Two nodes of one thread beside one, on links of several rates, and what `bench` predicts.

python -m benchmarks.nodes DATASET [--turns 3]

A link's rate is given as the bytes that it carries, each way, for each edge that one node trains
alone. An H100 on 100 Gbit/s has about 250.
"""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

from benchmarks.common import DISTKGE, IMAGES, axes, flags, run, run_json, spread, table
from benchmarks.network import two_nodes
from distkge.training.forecast import epoch_seconds

WORK = {"dim": 100, "negatives": 1000, "chunk_size": 1000, "batch_size": 16_384}
WORK |= {"device": "cpu", "threads": 1}  # type: ignore[dict-item]
BYTES_AN_EDGE = (100, 250, 1000)


def on_two(command: list[Any], bits_per_second: float) -> dict[str, Any]:
    with two_nodes(bits_per_second) as nodes, ThreadPoolExecutor(2) as pool:

        def start(rank: int) -> Any:
            job = {"RANK": str(rank), "LOCAL_RANK": "0", "WORLD_SIZE": "2", "MASTER_PORT": "29500"}
            job |= {"MASTER_ADDR": nodes[0].address, "GLOO_SOCKET_IFNAME": nodes[rank].interface}
            return (run if rank else run_json)(*nodes[rank].prefix, *command, env=os.environ | job)

        return list(pool.map(start, range(2)))[0]  # noqa: RUF015


def turn(data: str) -> list[tuple[float, float]]:
    """For each link: the measured and the predicted speed, as multiples of one node's."""
    command = [*DISTKGE, "bench", data, *flags(WORK), "--json"]
    alone = run_json(*command, "--link", "1Gbit", "--nodes", 2)
    seconds, (expected,), found = alone["seconds_per_epoch"], alone["forecasts"], []
    for size in BYTES_AN_EDGE:
        rate = 8 * size * alone["edges_per_second"]
        sending = expected["link_seconds"] * 1e9 / rate
        predicted = epoch_seconds(expected["compute_seconds"], sending, expected["exposed"])
        found.append((seconds / on_two(command, rate)["seconds_per_epoch"], seconds / predicted))
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATASET")
    parser.add_argument("--turns", type=int, default=3)
    given = parser.parse_args()
    by_link = zip(*(turn(given.data) for _ in range(given.turns)), strict=True)
    measured, predicted = zip(*(zip(*pairs, strict=True) for pairs in by_link), strict=True)
    rows = zip(BYTES_AN_EDGE, map(spread, measured), map(spread, predicted), strict=True)
    table(["Link, bytes an edge", "Two nodes against one", "Predicted"], rows)
    figure, (panel,) = axes(6, 3)
    panel.plot(BYTES_AN_EDGE, list(map(median, measured)), "o-", label="measured")
    panel.plot(BYTES_AN_EDGE, list(map(median, predicted)), "x--", label="predicted")
    panel.set(xscale="log", ylim=(0, 2.1), ylabel="speed of two nodes, against one")
    panel.set(xlabel="bytes of link for each edge that one node trains")
    panel.set_xticks(BYTES_AN_EDGE, map(str, BYTES_AN_EDGE))
    panel.minorticks_off()
    panel.legend(frameon=False)
    figure.savefig(IMAGES / "nodes.png", dpi=110)
