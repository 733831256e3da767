"""A warm start against a cold run, after a graph has gained a tenth more entities and edges.

python -m benchmarks.warm_start FB15K237
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import distkge
from benchmarks.common import table
from distkge.data.dataset import Dataset
from distkge.inference.names import Names

WORK: dict[str, Any] = {"dim": 200, "regularization": 0.04}


def earlier_graph(grown: Dataset) -> list[tuple[str, str, str]]:
    """Ten elevenths of the entities, and of the edges. Newcomers tend to have few edges."""
    random, train = np.random.default_rng(0), grown.triples("train")
    degrees = np.bincount(train[:, ::2].ravel(), minlength=grown.entities)
    modest = np.flatnonzero((degrees > 0) & (degrees <= np.median(degrees)))
    new = random.choice(modest, grown.entities // 11, replace=False)
    old = train[~np.isin(train[:, ::2], new).any(1)]
    heads, relations, tails = random.permutation(old)[: len(train) * 10 // 11].T
    names = Names(grown)
    kinds = [names.relations[one] for one in relations]
    return list(zip(names.entities(heads), kinds, names.entities(tails), strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="FB15K237")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        grown = distkge.prepare(parser.parse_args().data, folder / "grown")
        earlier = distkge.train(earlier_graph(grown), folder / "earlier", holdout=0, **WORK)
        runs = {
            "Cold": distkge.train(grown, folder / "cold", **WORK),
            "Warm": distkge.train(grown, folder / "warm", init_from=folder / "earlier"),
        }
        short = len(runs["Warm"].metrics())
        runs["Cold, as short"] = distkge.train(grown, folder / "short", epochs=short, **WORK)
        print(f"earlier: {earlier.dataset.info()}; grown: {grown.info()}")
        scores = {label: run.evaluate() for label, run in runs.items()}
        rows = (
            [label, len(runs[label].metrics()), f"{found['mrr']:.4f}", found.get("left_out", 0)]
            for label, found in scores.items()
        )
        table(["Run", "Epochs", "Test MRR", "Test triples left out"], rows)
