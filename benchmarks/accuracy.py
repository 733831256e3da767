"""Filtered test scores of the defaults and of the recipes, as tables for docs/benchmarks.md.

python -m benchmarks.accuracy [defaults] [models] [pairs] [plain] [products] [recipes]
    [--data FOLDER]

FOLDER holds a folder of splits for each graph. Without it, the graphs that have a name are
downloaded, and the Countries recipes are left out. An unmeasured recipe must be named in `--only`.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import distkge
from benchmarks.common import DISTKGE, flags, graph, run_json, spread, table, train_and_test
from distkge.catalog import MODELS
from distkge.inference.names import Names
from distkge.options import LOSSES
from distkge.recipes import recipes
from distkge.support.machine import cores

TYPES = "float32", "bfloat16"
SCORES = ("MRR", "Hits@1", "Hits@10", "Epochs", "Seconds")


def cells(found: dict[str, Any]) -> list[Any]:
    scores = (f"{found[key]:.3f}" for key in ("mrr", "hits@1", "hits@10"))
    return [*scores, found["epochs"], f"{found['seconds']:.0f}"]


def side_by_side(work: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """Runs of one thread, as many at once as there are cores."""
    with ThreadPoolExecutor(cores()) as pool:
        yield from pool.map(work, items)


def defaults(given: argparse.Namespace) -> None:
    names = filter(given.wanted, ["fb15k-237", "wn18rr", "umls", *["codex-s"] * bool(given.data)])
    rows = ([name, *cells(train_and_test(graph(given.data, name), {}))] for name in names)
    table(["Graph", *SCORES], rows)


def models(given: argparse.Namespace) -> None:
    def row(model: str) -> list[Any]:
        found = train_and_test(graph(given.data, "fb15k-237"), {"model": model, "threads": 1})
        return [model, *cells(found)]

    table(["Model", *SCORES], side_by_side(row, filter(given.wanted, MODELS)))


def pairs(given: argparse.Namespace) -> None:
    def row(model: str) -> list[str]:
        choices = ({"model": model, "loss": loss, "threads": 1} for loss in LOSSES)
        found = (train_and_test(graph(given.data, "umls"), options) for options in choices)
        return [model, *(f"{scores['mrr']:.2f}" for scores in found)]

    table(["UMLS", *LOSSES], side_by_side(row, filter(given.wanted, MODELS)))


def plain(given: argparse.Namespace) -> None:
    """The tuned kernels against plain torch, over three seeds."""

    def seeds(options: dict[str, Any]) -> str:
        small = {"dim": 64, "epochs": 30, "threads": 1}
        runs = ({**options, **small, "seed": seed} for seed in range(3))
        found = [train_and_test(graph(given.data, "umls"), one)["mrr"] for one in runs]
        return f"{statistics.mean(found):.4f} ± {statistics.stdev(found):.4f}"

    def row(model: str) -> list[str]:
        return [model, seeds({"model": model}), seeds({"model": model, "plain": True})]

    table(["UMLS", "Tuned", "Plain"], side_by_side(row, ["complex", "rotate"]))


def products(given: argparse.Namespace) -> None:
    """bfloat16 against float32 over three seeds, on the test triples that `train` ranks."""
    small = {"dim": 64, "negatives": 64, "threads": 1, "valid_triples": 1000, "eval_every": 99}
    models = {"complex": {"regularization": 0.03}, "transe": {"distance": "l2"}}

    def mrr(data: str, options: dict[str, Any]) -> float:
        with tempfile.TemporaryDirectory() as out:
            command = "train", data, "--out", out, *flags(small | options), "--json"
            return run_json(*DISTKGE, *command)["test"]["mrr"]

    def row(name: str, epochs: int, model: str) -> list[str]:
        options = {"model": model, **models[model], "epochs": epochs}
        runs = (options | {"products": x, "seed": seed} for x in TYPES for seed in range(3))
        found = list(side_by_side(partial(mrr, graph(given.data, name)), runs))
        return [f"{name}, {model}", spread(found[:3], ".4f"), spread(found[3:], ".4f")]

    graphs = [("fb15k-237", 8), *[("human-genes", 2)] * bool(given.data)]
    graphs = [one for one in graphs if given.wanted(one[0])]
    table(["Test MRR", *TYPES], (row(*one, model) for one in graphs for model in models))


def named_recipes(given: argparse.Namespace) -> None:
    def row(name: str) -> list[Any]:
        data = graph(
            given.data, name.partition("-")[2].removesuffix("-small").removesuffix("-unmeasured")
        )
        return [name, *cells(train_and_test(data, {"recipe": name}))]

    names = [x for x in filter(given.wanted, recipes()) if given.only or "unmeasured" not in x]
    table(["Recipe", *SCORES], (row(name) for name in names if "countries" not in name))
    if given.data and any("countries" in name for name in names):
        rows = (countries(name, given.data) for name in names if "countries" in name)
        table(["Recipe", "AUC-PR, mean of 3 seeds", "Least", "Most"], rows)


def countries(recipe: str, folder: str) -> list[str]:
    """Every test country against every region, pooled into one average precision."""
    data, found = Path(folder, recipe.partition("-")[2]), []
    regions = (data / "regions.list").read_text().split()
    for seed in range(3):
        with tempfile.TemporaryDirectory() as out:
            run = distkge.train(data, out, recipe=recipe, seed=seed, quiet=True)
            names, test = Names(run.dataset), run.dataset.triples("test")
            true = set(zip(names.entities(test[:, 0]), names.entities(test[:, 2]), strict=True))
            asked = [(one, region) for one in sorted(dict(true)) for region in regions]
            scores = run.score([(one, "locatedin", region) for one, region in asked])
        hits = np.array([pair in true for pair in asked])[np.argsort(-scores)]
        found.append((hits.cumsum() / np.arange(1, len(hits) + 1))[hits].mean())
    return [recipe, *(f"{value:.3f}" for value in (np.mean(found), min(found), max(found)))]


if __name__ == "__main__":
    parts = {part.__name__: part for part in (defaults, models, pairs, plain, products)}
    parts["recipes"] = named_recipes
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--data", metavar="FOLDER")
    parser.add_argument("--only", nargs="*", help="names of graphs, models or recipes")
    arguments = parser.parse_args()
    arguments.wanted = lambda name: not arguments.only or name in arguments.only
    for name in arguments.parts:
        parts[name](arguments)
