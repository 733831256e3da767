"""Using a model: the time of an answer, whole relations, new entities, and probabilities.

python -m benchmarks.decisions latency
python -m benchmarks.decisions pairs RUN RELATION
python -m benchmarks.decisions index RUN RELATION
python -m benchmarks.decisions new DATA
python -m benchmarks.decisions truth RUN FALSE_TRIPLES
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import distkge
from benchmarks.common import DISTKGE, run, spread, table
from distkge.data.synthetic import generate
from distkge.run import Run

SMALL = {"dim": 200, "epochs": 15, "negatives": 128, "regularization": 0.05, "eval_every": 0}


def milliseconds(work: Callable[[int], Any], turn: int) -> float:
    """The median of 40 calls, each with another number."""
    ends = [time.perf_counter()]
    for number in range(40 * turn, 40 * turn + 40):
        work(number)
        ends.append(time.perf_counter())
    return 1000 * float(np.median(np.diff(ends)))


def latency(folder: Path) -> None:
    graph = generate(folder / "graph", 500_000, 10, 2_000_000)
    trained = distkge.train(graph, folder / "run", dim=64, negatives=16, epochs=1, eval_every=0)
    names = trained.entities()["name"].to_pylist()

    def row(count: int) -> list[str]:
        among, rows = (
            names[:count] if count < len(names) else None,
            trained.embeddings(names[:count]),
        )

        def bare(number: int) -> None:
            scores = rows @ rows[number]
            best = np.argpartition(-scores, 10)[:10]
            best[np.argsort(-scores[best])]

        def ours(number: int) -> None:
            trained.predict(head=names[number], relation="1", candidates=among)

        times = np.array([[milliseconds(f, turn) for f in (ours, bare)] for turn in range(5)])
        return [f"{count:,}", *map(spread, (*times.T, times[:, 0] / times[:, 1]))]

    table(["Candidates", "predict, ms", "Bare NumPy, ms", "Ratio"], map(row, (500_000, 20_000)))


def pairs(folder: Path, stored: str, relation: str) -> None:
    """The whole command; and whether it agrees with NumPy, for a ComplEx run on a typed graph."""
    command = *DISTKGE, "predict", stored, "--relation", relation, "--top", 1000
    seconds = [run(*command, "--out", folder / "pairs.parquet")[1] for _ in range(3)]
    trained = distkge.load(stored)
    (kinds,) = (x for x in trained.relations().to_pylist() if x["name"] == relation)
    heads, tails = (
        [name for kind in kinds[side] for name in trained.entities(kind)["name"].to_pylist()]
        for side in ("head_types", "tail_types")
    )
    left = np.hstack(
        [trained.query_vectors(heads=heads, relation=relation), trained.embeddings(heads)]
    )
    right = np.hstack(
        [trained.embeddings(tails), trained.query_vectors(tails=tails, relation=relation)]
    )
    found = trained.predict(relation=relation, top=1000)
    known, above = (
        {
            (h, t)
            for split in trained.dataset.sizes
            for h, r, t in named(trained, split)
            if r == relation
        },
        set(),
    )
    for start in range(0, len(heads), 2000):
        rows, columns = np.nonzero(
            left[start : start + 2000] @ right.T / 2 > found[-1]["score"] - 1e-5
        )
        above |= {(heads[start + i], tails[j]) for i, j in zip(rows, columns, strict=True)}
    is_equal = above - known == {(x["head"], x["tail"]) for x in found}
    header = "Pairs", "Seconds", "Equal to brute force"
    table(header, [[f"{len(heads):,} x {len(tails):,}", spread(seconds, ".1f"), is_equal]])


def index(folder: Path, stored: str, relation: str) -> None:
    """FAISS's graph index, as in docs/using.md, against the exact best ten."""
    import faiss

    trained = distkge.load(stored)
    names = trained.entities()["name"].to_pylist()
    heads = [h for h, r, _ in named(trained, "test") if r == relation][:500]
    rows, queries = trained.embeddings(names), trained.query_vectors(heads=heads, relation=relation)
    exact = faiss.knn(queries, rows, 10, faiss.METRIC_INNER_PRODUCT)[1]
    graph = faiss.IndexHNSWFlat(rows.shape[1], 32, faiss.METRIC_INNER_PRODUCT)
    graph.add(rows)

    def row(effort: int) -> list[Any]:
        graph.hnsw.efSearch = effort
        found = graph.search(queries, 10)[1]
        return [effort, f"{(found[:, :, None] == exact[:, None]).any(2).mean():.3f}"]

    table(["efSearch", "Recall of the best 10"], map(row, (16, 64, 256)))


def new(folder: Path, data: str) -> None:
    """A twentieth of the entities is left out, and then added from its train edges."""
    whole = distkge.train(data, folder / "whole", **SMALL)
    names = whole.entities()["name"].to_numpy(False)
    late = set(np.random.default_rng(0).choice(names, len(names) // 20, replace=False))
    train = named(whole, "train")
    kept = [edge for edge in train if not late & {*edge[::2]}]
    early = distkge.train(kept, folder / "early", **SMALL, holdout=0)
    known, relations = set(early.entities()["name"].to_pylist()), {r for _, r, _ in kept}
    tied = {
        x for h, r, t in train for x, y in ((h, t), (t, h)) if y in known and r in relations
    } | known
    edges = [
        (h, r, t) for h, r, t in train if {h, t} <= tied and not {h, t} <= known and r in relations
    ]
    started = time.perf_counter()
    larger = early.with_entities(edges)
    seconds, one = time.perf_counter() - started, next(x for x in edges[0][::2] if x not in known)
    few = [edge for edge in edges if one in edge and {*edge[::2]} & known][:5]
    alone = [milliseconds(lambda _: early.with_entities(few), 0)]
    held = [*named(whole, "valid"), *named(whole, "test")]

    def row(split: str) -> list[Any]:
        """Both runs rank all held-out triples, so that they have the same filters."""
        own = {x for x in named(whole, split) if late & {*x[::2]} and {*x[::2]} <= tied}
        found = [mrr_of(one.ranks(triples=held), own) for one in (larger, whole)]
        return [split, len(own), *(f"{x:.3f}" for x in (*found, found[0] / found[1]))]

    table(["Split", "Triples", "MRR, added", "Retrained", "Ratio"], map(row, ("valid", "test")))
    print(
        f"\n{len(tied - known)} entities in {seconds:.0f} s; one with 5 edges in {alone[0]:.0f} ms"
    )


def truth(folder: Path, stored: str, false_triples: str) -> None:
    """The expected calibration error has ten bins of equal width."""
    trained = distkge.load(stored)
    (file,) = Path(false_triples).glob("test*")
    header, scores = [], []
    for name, value in trained.evaluate(false_triples=false_triples).items():
        header, scores = [*header, name], [*scores, round(value, 3)]
    for name, source in ("ECE", false_triples), ("ECE, with no false triples", None):
        true, false = (
            trained.score(x, probability=True, false_triples=source)
            for x in (named(trained, "test"), file)
        )
        chances = np.append(true, false)
        errors = np.bincount((10 * chances).astype(int).clip(max=9), np.append(true - 1, false))
        header, scores = [*header, name], [*scores, f"{np.abs(errors).sum() / len(chances):.3f}"]
    table(header, [scores])


def named(trained: Run, split: str) -> list[tuple[str, str, str]]:
    names, relations = (
        trained.entities()["name"].to_pylist(),
        trained.relations()["name"].to_pylist(),
    )
    return [
        (names[h], relations[r], names[t]) for h, r, t in trained.dataset.triples(split).tolist()
    ]


def mrr_of(ranks: pa.Table, triples: set[tuple[str, str, str]]) -> float:
    rows = zip(*ranks.to_pydict().values(), strict=True)
    return float(np.mean([1 / np.array(row[3:]) for row in rows if row[:3] in triples]))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (latency, pairs, index, new, truth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("words", nargs="*")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        parts[given.part](Path(scratch), *given.words)
