"""Test MRR against seconds of training, beside PyTorch-BigGraph and an earlier distkge.

python -m benchmarks.time_to_accuracy GRAPH --peer PYTHON --earlier TREE

GRAPH is a folder of train, valid and test .tsv.gz. The rates fall to zero over a run, so each of
our points is a run of its own, with default options but for those listed. Its seconds are those of
the whole command, with the import and the trial. The peer's are those of its epochs alone.
"""

import argparse
import gzip
import json
import sys
import tempfile
from pathlib import Path

import distkge
from benchmarks.common import DISTKGE, IMAGES, axes, flags, in_tree, run, run_json, table

TRIPLES = 2500  # of the test split, which all systems rank
OURS = {"epochs": 1}, {"epochs": 2}, {"epochs": 4}, {}
NARROW = [{"dim": 100, "epochs": epochs} for epochs in (1, 2, 3)]
# On Human genes' validation split, a rate of 0.3 beat 0.03, 0.1 and 1, batch negatives, a lower
# rate for relations, and the ranking loss with cosines.
BIGGRAPH = {"dim": 100, "negatives": 100, "epochs": 8, "config": json.dumps({"lr": 0.3})}
Points = list[tuple[float, float]]


def thinned(graph: Path, folder: Path) -> Path:
    """The graph with fewer test triples."""
    for name in "train.tsv.gz", "valid.tsv.gz":
        (folder / name).symlink_to((graph / name).resolve())
    lines = gzip.decompress((graph / "test.tsv.gz").read_bytes()).splitlines(keepends=True)
    kept = lines[:: max(1, len(lines) // TRIPLES)]
    (folder / "test.tsv.gz").write_bytes(gzip.compress(b"".join(kept)))
    return folder


def point(graph: Path, tree: Path, options: dict[str, int]) -> tuple[float, float]:
    settings = in_tree(tree)
    with tempfile.TemporaryDirectory() as out:
        run(*DISTKGE, "train", "demo", "--out", f"{out}/compiling", "--epochs", 1, **settings)
        command = "train", graph, "--out", f"{out}/run", "--eval-every", 0, *flags(options)
        seconds = run(*DISTKGE, *command, **settings)[1]
        return seconds, distkge.load(f"{out}/run", quiet=True).evaluate()["mrr"]


def plot(curves: dict[str, Points]) -> None:
    figure, (panel,) = axes(7, 3.2)
    for name, points in curves.items():
        panel.semilogx(*zip(*points, strict=True), "o-", label=name)
    panel.set(xlabel="seconds on two cores", ylabel="test MRR", ylim=(0, None))
    panel.xaxis.set_major_formatter("{x:g}")
    panel.legend(frameon=False)
    figure.savefig(IMAGES / "time_to_accuracy.png", dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", type=Path)
    parser.add_argument("--peer", metavar="PYTHON", default=sys.executable)
    parser.add_argument("--earlier", metavar="TREE", type=Path, required=True)
    given, here = parser.parse_args(), Path(__file__).parent
    with tempfile.TemporaryDirectory() as scratch:
        data, script = thinned(given.graph, Path(scratch)), here / "peers/biggraph_complex.py"
        found = {
            "distkge": [point(data, here.parent, options) for options in OURS],
            "distkge --dim 100": [point(data, here.parent, options) for options in NARROW],
            "distkge 0.1": [point(data, given.earlier, {})],
            "PyTorch-BigGraph": run_json(given.peer, script, data, "--curve", *flags(BIGGRAPH)),
        }
    rows = ([name, f"{x:.0f}", f"{y:.3f}"] for name, points in found.items() for x, y in points)
    table(["System", "Seconds", "Test MRR"], rows)
    plot(found)
