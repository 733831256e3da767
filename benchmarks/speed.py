"""distkge beside its peers and a plain-torch baseline, on equal work in one run.

python -m benchmarks.speed FB15K237 --peer PYTHON [peers] [negatives] [scaling] [losses] ...

FB15K237 is the folder of its splits, and PYTHON has benchmarks/peers/requirements.txt installed.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import distkge
from benchmarks import baseline
from benchmarks.common import DISTKGE, IMAGES, axes, flags, in_tree, run, run_json, spread, table
from distkge import api
from distkge.catalog import MODELS
from distkge.data.dataset import Dataset
from distkge.data.synthetic import generate
from distkge.options import LOSSES

PEERS = Path(__file__).with_name("peers")
# As the peers train: row-wise Adagrad, no regulariser, uniform negatives, only the target masked.
BARE = {"optimizer": "row-adagrad", "regularization": 0, "mask": "target"}
BARE |= {"own_negatives": 0, "anchor_negative": False}
CPU = {"device": "cpu", "threads": 2}
SHAPE = ("model", "dim", "batch_size", "negatives", "chunk_size")
COMPLEX = dict(zip(SHAPE, ("complex", 200, 1000, 100, 100), strict=True))
ROTATE = dict(zip(SHAPE, ("rotate", 400, 1024, 64, 64), strict=True))
LARGE = dict(zip(SHAPE, ("complex", 100, 50_000, 1000, 1000), strict=True))
IN_A_TREE = """import json, sys
from distkge import api
from distkge.data.synthetic import generate
graph = str(generate(sys.argv[1], 14_541, 237, 100_000).folder)
print(json.dumps([api.bench(graph, graph, {"model": x})["edges_per_second"] for x in sys.argv[2:]]))
"""


def bench(dataset: Dataset, **options: Any) -> dict[str, Any]:
    """In a process of its own, as a user would run it."""
    return run_json(*DISTKGE, "bench", dataset.folder, *flags({**BARE, **options}), "--json")


def rate(dataset: Dataset, **options: Any) -> float:
    return bench(dataset, **options)["edges_per_second"]


def plain_rate(dataset: Dataset, work: dict[str, Any], device: str) -> float:
    graph = dataset.triples("train"), dataset.entities, dataset.relations
    return baseline.run(*graph, **work, device=device, threads=2, seconds=3)


def timed(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def turns(count: int, *measures: Callable[[], Any]) -> list[np.ndarray]:
    """The systems take turns, so that a slow spell of the machine falls on all."""
    found = [[measure() for measure in measures] for _ in range(count)]
    return [np.array(values) for values in zip(*found, strict=True)]


def peer(given: argparse.Namespace, folder: Path, script: str, *words: Any) -> dict[str, Any]:
    environment = {**os.environ, "PYSTOW_HOME": str(folder / "pystow")}
    return run_json(given.peer, PEERS / script, given.data, *words, env=environment)


def peers(given: argparse.Namespace, freebase: Dataset, folder: Path) -> None:
    theirs, ours, pykeen, rotate = turns(
        given.turns,
        lambda: peer(given, folder, "biggraph_complex.py", "--epochs", 1)["edges_per_second"],
        lambda: rate(freebase, **COMPLEX, **CPU, epochs=2),
        lambda: peer(given, folder, "pykeen_rotate.py", "--batches", 2)["edges_per_second"],
        lambda: rate(freebase, **ROTATE, **CPU),
    )
    rates = {
        "ComplEx": ("PyTorch-BigGraph", theirs, ours),
        "RotatE": ("PyKEEN", pykeen, rotate),
    }
    rows = [
        [
            f"{name}, edges/s",
            f"{np.median(us):,.0f}",
            f"{who}: {np.median(them):,.0f}",
            spread(us / them, ".1f"),
        ]
        for name, (who, them, us) in rates.items()
    ]
    table(["Work", "distkge", "Peer", "Ratio"], rows)

    figure, panels = axes(9, 1.5, 2)
    for panel, (name, (who, *values)) in zip(panels, rates.items(), strict=True):
        bars = panel.barh([who, "distkge"], np.median(values, 1), color=["0.7", "#3b78c4"])
        panel.bar_label(bars, fmt=" {:,.0f}")
        panel.set(
            title=f"{name}: edges a second on two cores", xticks=[], xlim=(0, 1.25 * np.max(values))
        )
        panel.spines["bottom"].set_visible(False)
    figure.savefig(IMAGES / "speed.png", dpi=110)


def negatives(given: argparse.Namespace, freebase: Dataset, folder: Path) -> None:
    """ComplEx with 1,000 negatives a side, and then its ranking of the test split."""
    work = {**COMPLEX, "negatives": 1000, "chunk_size": 1000}
    stored = distkge.train(freebase, folder / "run", **COMPLEX, **CPU, epochs=1).folder.path

    def biggraph() -> list[float]:
        words = "--epochs", 1, "--negatives", 1000, "--rank"
        found = peer(given, folder, "biggraph_complex.py", *words)
        return [found["edges_per_second"], found["ranking_seconds"]]

    theirs, ours, plain, ranking = turns(
        given.turns,
        biggraph,
        lambda: rate(freebase, **work, **CPU),
        lambda: plain_rate(freebase, work, "cpu"),
        lambda: timed(distkge.load(stored).evaluate),
    )
    rows = [
        ("Edges/s, beside PyTorch-BigGraph", ours, theirs[:, 0], ours / theirs[:, 0]),
        ("Edges/s, beside plain torch", ours, plain, ours / plain),
        ("Ranking, s, beside PyTorch-BigGraph", ranking, theirs[:, 1], theirs[:, 1] / ranking),
    ]
    cells = ([x, *(f"{np.median(y):,.1f}" for y in ys), spread(z, ".1f")] for x, *ys, z in rows)
    table(["Work", "distkge", "Peer", "Ratio"], cells)


def scaling(given: argparse.Namespace, freebase: Dataset, folder: Path) -> None:
    work = flags({"batch_size": 10_000, "device": "cpu", "threads": 1})

    def default_shape(workers: int) -> float:
        command = "bench", freebase.folder, *work, "--workers", workers, "--json"
        return run_json(*DISTKGE, *command)["edges_per_second"]

    one, two = turns(given.turns, lambda: default_shape(1), lambda: default_shape(2))
    row = f"{np.median(one):,.0f}", f"{np.median(two):,.0f}", spread(two / one)
    table(["One worker, edges/s", "Two workers", "Ratio"], [row])


def losses(given: argparse.Namespace, freebase: Dataset, folder: Path) -> None:
    """Each as a share of the speed of ComplEx with the softmax; in brackets, with dropout."""
    graph = str(generate(folder / "graph", 14_541, 237, 100_000).folder)
    work = {**CPU, "dim": 200, "negatives": 128, "batch_size": 2048, "quiet": True}
    models = {"complex": {}, "distmult": {}, "transe": {"distance": "l2"}}
    cases = list(product(models, LOSSES[:-1], (0, 0.2)))

    def speed(model: str, loss: str, dropout: float) -> float:
        options = {**work, **models[model], "model": model, "loss": loss, "dropout": dropout}
        return api.bench(graph, folder, options)["edges_per_second"]

    found = np.array(turns(given.turns, *(partial(speed, *case) for case in cases)))
    shares = np.median(found / found[0], 1).reshape(len(models), -1, 2)
    rows = (
        [x, *(f"{a:.2f} ({b:.2f})" for a, b in row)] for x, row in zip(models, shares, strict=True)
    )
    table(["Model", *LOSSES[:-1]], rows)


def tiled(given: argparse.Namespace, freebase: Dataset, folder: Path) -> None:
    """The models with matrices or projections, at their defaults, beside the `--earlier` tree."""
    models = "rescal", "transh", "transr", "transd"

    def speeds(tree: Path) -> list[float]:
        with tempfile.TemporaryDirectory() as scratch:
            return run_json(sys.executable, "-c", IN_A_TREE, scratch, *models, **in_tree(tree))

    trees = Path(__file__).parents[1], given.earlier
    ours, theirs = turns(given.turns, *(partial(speeds, tree) for tree in trees))
    found = zip(models, np.median(ours, 0), (ours / theirs).T, strict=True)
    table(["Model", "Edges/s", "Ratio"], ([x, f"{y:,.0f}", spread(z, ".1f")] for x, y, z in found))


def corners(given: argparse.Namespace, freebase: Dataset, folder: Path) -> None:
    """Every model with every loss; then the other commands."""
    graphs = {
        "small": generate(folder / "small", 1000, 20, 200_000, test=1000),
        "large": generate(folder / "large", 1_000_000, 200, 300_000, test=1000),
    }

    def row(model: str) -> list[str]:
        work = {"model": model, "dim": 100, "batch_size": 2048, "negatives": 64, "device": "cpu"}
        work["quiet"] = True
        found = (
            [api.bench(str(g.folder), folder, {**work, "loss": loss}) for g in graphs.values()]
            for loss in LOSSES
        )
        return [
            model,
            *(" / ".join(f"{x['edges_per_second'] / 1e3:.0f}" for x in xs) for xs in found),
        ]

    table(["Thousand edges/s, small / large", *LOSSES], map(row, MODELS))

    def seconds(size: str) -> dict[str, float]:
        out = folder / f"run-{size}"
        train = flags({"dim": 100, "epochs": 1, "negatives": 64, "eval_every": 0})
        commands = {
            "--help": ["--help"],
            "train, one epoch": ["train", graphs[size].folder, "--out", out, *train],
            "info": ["info", out],
            "eval, 1,000 triples": ["eval", out],
            "predict": ["predict", out, "--head", "1", "--relation", "1"],
            "neighbors": ["neighbors", out, "1"],
            "report": ["report", out],
        }
        for kind in "parquet", "npy", "word2vec":
            commands[f"export, {kind}"] = [
                "export",
                out,
                "--out",
                f"{out}-export",
                "--format",
                kind,
            ]
        return {name: run(*DISTKGE, *words)[1] for name, words in commands.items()}

    small, large = map(seconds, graphs)
    table(
        ["Command, s", "Small", "Large"], ([k, f"{small[k]:.2f}", f"{large[k]:.2f}"] for k in small)
    )


def sizes(given: argparse.Namespace, freebase: Dataset, folder: Path) -> None:
    """A light step, so that reading and sampling have their largest share."""

    def row(edges: int) -> list[str]:
        dataset = generate(folder / str(edges), edges // 20, 1000, edges)
        found = bench(dataset, dim=16, batch_size=10_000, negatives=32, chunk_size=250)
        feed = edges / (found["seconds"]["reading"] + found["seconds"]["sampling"])
        numbers = found["seconds_per_epoch"], found["peak_host_bytes"] / 1e9, feed / 1e6
        return [f"{edges:,}", *(f"{x:.2f}" for x in numbers)]

    header = "Edges", "Epoch, s", "Peak memory, GB", "Million edges fed by a thread, a second"
    table(header, map(row, (10**6, 10**7, 10**8)))


if __name__ == "__main__":
    parts = {
        part.__name__: part for part in (peers, negatives, scaling, losses, tiled, corners, sizes)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="FB15K237")
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--peer", metavar="PYTHON", default=sys.executable)
    parser.add_argument("--earlier", metavar="TREE", type=Path, default=Path())
    arguments = parser.parse_intermixed_args()
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            prepared = distkge.prepare(arguments.data, Path(scratch, "fb15k-237"))
            parts[name](arguments, prepared, Path(scratch))
