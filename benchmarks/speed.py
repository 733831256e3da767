"""distkge beside its peers and a plain-torch baseline, on equal work in one run.

python -m benchmarks.speed FB15K237 --peer PYTHON [peers] [scaling] [corners] [sizes]

FB15K237 is the folder of its splits, and PYTHON has benchmarks/peers/requirements.txt installed.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import distkge
from benchmarks import baseline
from benchmarks.common import DISTKGE, IMAGES, axes, flags, run, run_json, table
from distkge import api
from distkge.catalog import MODELS
from distkge.data.dataset import Dataset
from distkge.data.synthetic import generate
from distkge.options import LOSSES

PEERS = Path(__file__).with_name("peers")
# As the peers train: row-wise Adagrad, no regulariser, uniform negatives, only the target masked.
BARE = {"optimizer": "row-adagrad", "regularization": 0, "mask": "target"}
BARE |= {"own_negatives": 0, "anchor_negative": False}
SHAPE = ("model", "dim", "batch_size", "negatives", "chunk_size")
COMPLEX = dict(zip(SHAPE, ("complex", 200, 1000, 100, 100), strict=True))
ROTATE = dict(zip(SHAPE, ("rotate", 400, 1024, 64, 64), strict=True))
LARGE = dict(zip(SHAPE, ("complex", 100, 50_000, 1000, 1000), strict=True))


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


def medians(measures: list[Callable[[], Any]], repeats: int = 3) -> list[Any]:
    """The systems take turns, so that a slow spell of the machine falls on all."""
    found = [[measure() for measure in measures] for _ in range(repeats)]
    return [
        {
            key: statistics.median(one[key] for one in runs)
            for key in runs[0]
            if "second" in key and not isinstance(runs[0][key], list)
        }
        if isinstance(runs[0], dict)
        else statistics.median(runs)
        for runs in zip(*found, strict=True)
    ]


def peers(given: argparse.Namespace, freebase: Dataset, folder: Path) -> None:
    def peer(script: str, *words: Any) -> dict[str, Any]:
        environment = {**os.environ, "PYSTOW_HOME": str(folder / "pystow")}
        return run_json(given.peer, PEERS / script, given.data, *words, env=environment)

    cpu = {"device": "cpu", "threads": 2}
    trained = distkge.train(freebase, folder / "run", **COMPLEX, **cpu, epochs=1)
    biggraph, ours, plain, ranking = medians([
        lambda: peer("biggraph_complex.py", "--epochs", 2, "--rank"),
        lambda: rate(freebase, **COMPLEX, **cpu, epochs=4),
        lambda: plain_rate(freebase, COMPLEX, "cpu"),
        lambda: timed(trained.evaluate),
    ])  # fmt: skip
    pykeen, rotate, plain_rotate = medians([
        lambda: peer("pykeen_rotate.py", "--batches", 4),
        lambda: rate(freebase, **ROTATE, **cpu),
        lambda: plain_rate(freebase, ROTATE, "cpu"),
    ])  # fmt: skip
    rates = {
        "ComplEx": ("PyTorch-BigGraph", biggraph["edges_per_second"], plain, ours),
        "RotatE": ("PyKEEN", pykeen["edges_per_second"], plain_rotate, rotate),
    }
    rows = [
        [
            f"{name}, edges/s",
            f"{us:,.0f}",
            f"{who} {peer:,.0f}",
            f"{us / peer:.1f}",
            f"{torch:,.0f}",
        ]
        for name, (who, peer, torch, us) in rates.items()
    ]
    theirs = biggraph["ranking_seconds"]
    rows.append(
        [
            "Filtered test ranking, s",
            f"{ranking:.2f}",
            f"PyTorch-BigGraph {theirs:.2f}",
            f"{theirs / ranking:.1f}",
            "",
        ]
    )
    table(["Work", "distkge", "Peer", "Ratio", "Plain torch"], rows)

    figure, panels = axes(9, 1.9, 2)
    for panel, (name, (who, *values)) in zip(panels, rates.items(), strict=True):
        bars = panel.barh([who, "plain torch", "distkge"], values, color=["0.7", "0.7", "#3b78c4"])
        panel.bar_label(bars, fmt=" {:,.0f}")
        panel.set(
            title=f"{name}: edges a second on two cores", xticks=[], xlim=(0, 1.25 * max(values))
        )
        panel.spines["bottom"].set_visible(False)
    figure.savefig(IMAGES / "speed.png", dpi=110)


def scaling(given: argparse.Namespace, freebase: Dataset, folder: Path) -> None:
    def row(label: str, work: dict[str, Any]) -> list[str]:
        work = {**work, "batch_size": 10_000, "device": "cpu", "threads": 1}
        one, two = medians([lambda w=w: rate(freebase, **work, workers=w) for w in (1, 2)])
        return [label, f"{one:,.0f}", f"{two:,.0f}", f"{two / one:.2f}"]

    works = {"Default shape": {"epochs": 1}, "The peers' shape": {**COMPLEX, "epochs": 3}}
    table(
        ["ComplEx, edges/s", "One worker", "Two workers", "Ratio"], map(row, works, works.values())
    )


def corners(given: argparse.Namespace, freebase: Dataset, folder: Path) -> None:
    """Every model with every loss; then the other commands."""
    graphs = {
        "small": generate(folder / "small", 1000, 20, 20_000, test=1000),
        "large": generate(folder / "large", 1_000_000, 200, 50_000, test=1000),
    }

    def row(model: str) -> list[str]:
        work = {"model": model, "dim": 100, "batch_size": 2048, "negatives": 64, "device": "cpu"}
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
    parts = {part.__name__: part for part in (peers, scaling, corners, sizes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="FB15K237")
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--peer", metavar="PYTHON", default=sys.executable)
    arguments = parser.parse_intermixed_args()
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            prepared = distkge.prepare(arguments.data, Path(scratch, "fb15k-237"))
            parts[name](arguments, prepared, Path(scratch))
