"""Accuracy as workers are added and partitions park, at dim 64.

python -m benchmarks.workers GRAPH... [--epochs N] [--model NAME] [--negatives N] [--results FILE]

Every job of a graph has the options that its run on one worker chose, and several workers exchange
their rows a step late, as they would between nodes. FILE keeps the scores, so that
the same command goes on, and the plot has all of them.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import distkge
from benchmarks.common import IMAGES, axes, table

JOBS = {
    "1 worker": {},
    "2 workers": {"workers": 2, "delay": True},
    "8 workers": {"workers": 8, "delay": True},
    "16 partitions": {"partitions": 16},
    "16 partitions on 2": {"workers": 2, "partitions": 16, "delay": True},
}
Results = dict[str, dict[str, float]]


def measure(given: argparse.Namespace, results: Results) -> Iterator[list[Any]]:
    for data in given.graphs:
        name = f"{Path(data).name}, {given.model}, {given.epochs or 'default'} epochs"
        found = results.setdefault(name, {})
        options = {"model": given.model, "dim": 64, "epochs": given.epochs, "eval_every": 0}
        options |= {"negatives": given.negatives}
        for label, job in JOBS.items():
            if label not in found:
                with tempfile.TemporaryDirectory() as folder:
                    weight = found.get("regularization")
                    run = distkge.train(
                        data, folder, **options, **job, regularization=weight, quiet=True
                    )
                    found |= {
                        label: run.evaluate()["mrr"],
                        "regularization": run.options.regularization,
                    }
                if given.results:
                    given.results.write_text(json.dumps(results))
        yield [name, *(f"{found[label]:.3f}" for label in JOBS)]


def plot(results: Results) -> None:
    figure, (panel,) = axes(9, 3.6)
    for (name, found), marker in zip(results.items(), "osD^v<>PX*", strict=False):
        panel.plot(
            list(JOBS),
            [found[x] - found["1 worker"] for x in JOBS],
            marker + "-",
            label=name,
            linewidth=0.7,
        )
    panel.axhspan(-0.01, 0.01, color="0.93", zorder=0)
    panel.set(ylabel="test MRR, less that of one worker")
    panel.legend(frameon=False, fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))
    figure.savefig(IMAGES / "workers.png", dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="+", metavar="GRAPH")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--negatives", type=int)
    parser.add_argument("--model", default="complex")
    parser.add_argument("--results", type=Path, metavar="FILE.json")
    arguments = parser.parse_args()
    kept = arguments.results and arguments.results.exists()
    scores: Results = json.loads(arguments.results.read_text()) if kept else {}
    table(["Test MRR", *JOBS], measure(arguments, scores))
    plot({name: found for name, found in scores.items() if found.keys() >= JOBS.keys()})
