"""Accuracy as workers are added and partitions park, with global and with local negatives.

python -m benchmarks.workers [--data FOLDER]
"""

import argparse
import statistics
from collections.abc import Iterator
from typing import Any

from benchmarks.common import IMAGES, axes, graph, table, train_and_test

FREEBASE = {"recipe": "complex-fb15k-237-small", "batch_size": 8192, "epochs": 20}
WORDNET = {"recipe": "complex-wn18rr-small", "batch_size": 8192}
# A label, the job, and the seeds with global negatives. Of a worker's ten partitions, two are on
# its device, and the visitors take the room of half a one.
JOBS = {
    "fb15k-237": [
        ("1", {}, 3),
        ("2", {"workers": 2}, 1),
        ("4", {"workers": 4}, 1),
        ("8", {"workers": 8}, 3),
        ("1, ¼ resident", {"partitions": 10}, 3),
        ("2, ¼ resident", {"workers": 2, "partitions": 20}, 1),
        ("4, ¼ resident", {"workers": 4, "partitions": 40}, 1),
    ],
    "wn18rr": [("1", {}, 1), ("8", {"workers": 8}, 1), ("1, ¼ resident", {"partitions": 10}, 1)],
}


def measure(folder: str | None, results: dict[str, list]) -> Iterator[list[Any]]:
    for (name, jobs), recipe in zip(JOBS.items(), (FREEBASE, WORDNET), strict=True):
        for label, job, seeds in jobs:
            data, options = graph(folder, name), {**recipe, **job, "eval_every": 0}
            found = [train_and_test(data, {**options, "seed": i})["mrr"] for i in range(seeds)]
            # One worker with the whole table has every entity at hand.
            local = (
                train_and_test(data, {**options, "local_negatives": True})["mrr"]
                if job
                else found[0]
            )
            results.setdefault(name, []).append((label, statistics.mean(found), local))
            each = f" ({', '.join(f'{x:.4f}' for x in found)})" * (seeds > 1)
            yield [name, label, f"{statistics.mean(found):.4f}{each}", f"{local:.4f}"]


def plot(results: dict[str, list]) -> None:
    figure, panels = axes(10, 3.2, 2)
    panels[0].get_gridspec().set_width_ratios([7, 3])
    for panel, (name, rows) in zip(panels, results.items(), strict=True):
        labels, everywhere, local = zip(*rows, strict=True)
        labels = [label.replace(", ", "\n") for label in labels]
        panel.axhline(everywhere[0], color="0.8", linewidth=1, zorder=0)
        panel.plot(labels, local, "s", color="#d08030", label="local negatives")
        panel.plot(labels, everywhere, "o", color="#3b78c4", label="global negatives (the default)")
        panel.set(title=name, xlabel="workers", ylabel="test MRR", xlim=(-0.5, len(labels) - 0.5))
    panels[0].legend(frameon=False, loc="lower left")
    figure.savefig(IMAGES / "workers.png", dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="FOLDER", help="with a folder of splits for each graph")
    found: dict[str, list] = {}
    header = "Graph", "Workers", "Global negatives", "Local negatives"
    table(header, measure(parser.parse_args().data, found))
    plot(found)
