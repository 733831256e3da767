"""The speed targets on one GPU, a few minutes at a time. benchmarks.card runs them all.

python -m benchmarks.gpu_targets FB15K237 PART --scratch FOLDER
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import distkge
from benchmarks.common import table
from benchmarks.speed import BARE, COMPLEX, LARGE, SHAPE, bench, plain_rate, rate, timed
from distkge.data.dataset import Dataset
from distkge.data.sizes import PRESETS
from distkge.data.synthetic import generate

Rows = Iterator[list[Any]]


class Targets:
    """Each method yields rows of work, measure and target. Graphs are kept in `scratch`."""

    def __init__(self, data: str, scratch: Path, device: str = "cuda", shrink: int = 1) -> None:
        self._data, self._scratch, self._device, self._shrink = data, scratch, device, shrink
        self._tuned = {"device": device, "compile": True}
        self._work = {**LARGE, "batch_size": max(1000, LARGE["batch_size"] // shrink)}

    def large(self) -> Rows:
        ours = rate(self._large(100_000_000), **self._work, **self._tuned, epochs=2)
        yield ["Large, million edges/s", f"{ours / 1e6:.1f}", 50]
        plain = plain_rate(self._large(10_000_000), self._work, self._device)
        yield ["Large, times plain torch", f"{ours / plain:.1f}", 4.5]

    def losses(self) -> Rows:
        others = [{"loss": loss} for loss in ("logistic", "self-adversarial", "margin")]
        for other in [*others, {"model": "distmult"}, {"model": "transe", "distance": "l2"}]:
            found = rate(self._large(100_000_000), **self._work | other, **self._tuned)
            yield [f"Large, {' '.join(other.values())}, million edges/s", f"{found / 1e6:.1f}", 30]

    def models(self) -> Rows:
        freebase = distkge.prepare(self._data, self._scratch / "fb15k-237")
        for model, dim, target in ("rotate", 2000, 0.9), ("transe", 1000, 2):
            work = dict(zip(SHAPE, (model, dim, 1024, 256, 256), strict=True))
            found = rate(freebase, **work, **self._tuned, epochs=max(1, 10 // self._shrink))
            yield [f"{model}, million edges/s", f"{found / 1e6:.2f}", target]
        for model in "rescal", "transr":
            work = {**self._work, "model": model, "dim": 128}
            ours = rate(self._large(100_000_000), **work, **self._tuned, tile_size=1000)
            ratio = ours / plain_rate(self._large(10_000_000), work, self._device)
            yield [f"{model} at dim 128, times plain torch", f"{ratio:.1f}", 5]
        options = {**COMPLEX, "device": self._device, "epochs": 1}
        trained = distkge.train(freebase, self._scratch / "run", **options)
        yield ["Ranking FB15k-237's test split, s", f"{timed(trained.evaluate):.2f}", 1]

    def freebase(self) -> Rows:
        found = bench(self._huge(), **self._work, **self._tuned)
        yield ["An epoch of Freebase86m's shape, s", f"{found['seconds_per_epoch']:.1f}", 6.5]

    def parked(self) -> Rows:
        for label, overlap in ("", {}), (" with no overlap", {"overlap": False}):
            found = bench(self._huge(), **self._work, **self._tuned, memory="16GB", **overlap)
            work = f"An epoch of Freebase86m's shape in 16 GB{label}, s"
            yield [work, f"{found['seconds_per_epoch']:.1f}", ""]

    def ranking(self) -> Rows:
        once = {**self._work, **BARE, **self._tuned, "epochs": 1, "eval_every": 0}
        trained = distkge.train(self._huge(), self._scratch / "huge-run", **once)
        seconds = timed(trained.evaluate)
        yield ["Ranking 10,000 triples against 86M entities, s", f"{seconds:.0f}", 30]

    def _large(self, edges: int) -> Dataset:
        sizes = 4_000_000 // self._shrink, 1000, edges // self._shrink
        return generate(self._scratch / f"large-{sizes[-1]}", *sizes)

    def _huge(self) -> Dataset:
        sizes = [max(1, size // self._shrink) for size in PRESETS["freebase86m"]]
        return generate(self._scratch / f"huge-{sizes[0]}", *sizes, test=10_000)


PARTS = [name for name in vars(Targets) if not name.startswith("_")]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="FB15K237")
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--scratch", type=Path, required=True)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divides the sizes, for a trial")
    given = parser.parse_args()
    targets = Targets(given.data, given.scratch, given.device, given.shrink)
    table(["On one GPU", "Measured", "Target"], getattr(targets, given.part)())
