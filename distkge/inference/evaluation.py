"""Scores of a model on some triples: overall, broken down, and beside a baseline."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distkge.inference.graph import Graph
from distkge.inference.popularity import Popularity
from distkge.inference.ranking import Ranking, scores_of
from distkge.inference.scoring import Scorer
from distkge.support.errors import UserError

BREAKDOWNS = ("relation", "side", "kind")


def ranked(
    graph: Graph, scorer: Scorer, triples: np.ndarray, typed: bool
) -> tuple[Ranking, np.ndarray]:
    ranking = Ranking(graph.dataset, triples, added=graph.added)
    return ranking, ranking.ranks(scorer, graph.type_mask() if typed else None)


def check_breakdowns(by: Sequence[str]) -> None:
    for name in set(by) - set(BREAKDOWNS):
        raise UserError(f"--by takes {', '.join(BREAKDOWNS)}; not {name!r}")


def evaluate(
    graph: Graph,
    ranking: Ranking,
    ranks: np.ndarray,
    by: Sequence[str] = (),
    typed: bool = False,
    baseline: bool = False,
) -> dict[str, Any]:
    dataset, triples, popular = graph.dataset, ranking.queries[: ranks.shape[1]], None
    popularity = Popularity(dataset) if baseline or "kind" in by else None
    if baseline and popularity:
        sizes = np.bincount(graph.type_codes, minlength=len(graph.types)) if typed else None
        popular = popularity.ranks(ranking, None if sizes is None else graph.takes @ sizes)

    def scores(which: Any) -> dict[str, Any]:
        """`which` indexes [sides, triples]."""
        return scores_of(ranks[which], None if popular is None else popular[which])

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
