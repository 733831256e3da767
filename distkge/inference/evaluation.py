"""Scores of a model on some triples: overall, broken down, and beside a baseline."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distkge import kernels
from distkge.data.dataset import Dataset
from distkge.inference.candidates import by_type
from distkge.inference.popularity import Popularity
from distkge.inference.ranking import Ranking, summarize
from distkge.inference.scoring import Scorer
from distkge.parallel.group import CPU
from distkge.support.errors import UserError

BREAKDOWNS = ("relation", "side", "kind")


def evaluate(
    dataset: Dataset,
    scorer: Scorer,
    triples: np.ndarray,
    by: Sequence[str] = (),
    typed: bool = False,
    baseline: bool = False,
) -> dict[str, Any]:
    for name in set(by) - set(BREAKDOWNS):
        raise UserError(f"--by takes {', '.join(BREAKDOWNS)}; not {name!r}")
    ranking, mask = Ranking(dataset, triples), by_type(dataset) if typed else None
    ranks = ranking.ranks(scorer, mask)
    on_host = kernels.for_device(CPU, scorer.plan.plain)
    popularity = Popularity(dataset, on_host) if baseline or "kind" in by else None
    popular = ranking.ranks(popularity, mask) if baseline else None  # type: ignore[arg-type]

    def scores(which: Any) -> dict[str, Any]:
        """`which` indexes [sides, triples]."""
        found = {**summarize(ranks[which]), "triples": ranks[which].shape[-1]}
        return found if popular is None else {**found, "baseline": summarize(popular[which])}

    def grouped(names: Sequence[str]) -> dict[str, Any]:
        """By a name for each relation, the largest group first."""
        distinct, codes = np.unique(np.array(names, object), return_inverse=True)
        codes = codes[triples[:, 1]]
        members = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
        order = sorted(np.unique(codes), key=lambda code: -len(members[code]))
        return {distinct[code]: scores((slice(None), members[code])) for code in order}

    result = scores(slice(None))
    result["candidates"] = "entities of the relation's types" if typed else "all entities"
    result["filter"] = "train, valid and test"
    if "side" in by:
        result["by_side"] = {"tail": scores(0), "head": scores(1)}
    if "kind" in by and popularity:
        result["by_kind"] = grouped(popularity.relation_kinds())
    if "relation" in by:
        result["by_relation"] = grouped(dataset.relation_rows["name"].to_pylist())
    return result
