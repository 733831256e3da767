"""Filtered ranks against all entities. Each worker counts rivals among the rows that it holds."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distkge.data.answers import Answers, both_ways, query_keys
from distkge.data.dataset import NO_EDGES, SPLITS, Dataset
from distkge.data.keys import KeySet
from distkge.inference.scoring import Scorer
from distkge.options import TrainOptions
from distkge.store.run import RunFolder
from distkge.support.console import progress
from distkge.support.errors import TrainingError

QUICK_TEST_SCORES = 1 << 30
BEFORE_TEST = SPLITS[:2]
NOT_FINITE = "the model gives scores that are not finite; train at a lower --lr"

# For queries that start (anchor, direction), and a range of ids: which candidates take no part.
CandidateMask = Callable[[np.ndarray, range], Tensor]


def known_answers(
    dataset: Dataset,
    queries: np.ndarray,
    splits: Sequence[str] = SPLITS,
    more: np.ndarray = NO_EDGES,
) -> Answers:
    """What the splits and `more` triples answer to queries that start (anchor, direction)."""
    keys, anchors = KeySet(query_keys(queries, dataset.relations)), np.unique(queries[:, 0])

    def has_anchor(ids: range) -> bool:
        return bool(np.searchsorted(anchors, ids.start) < np.searchsorted(anchors, ids.stop))

    def answering(triples: np.ndarray) -> np.ndarray:
        edges = both_ways(triples, dataset.relations)
        return edges[keys.find(query_keys(edges, dataset.relations))[0]]

    cells = (cell for split in splits for cell in dataset.cells(split))
    near = (dataset.read(x).triples for x in cells if has_anchor(x.heads) or has_anchor(x.tails))
    return Answers.of(np.concatenate([*map(answering, near), answering(more)]), dataset.relations)


class Ranking:
    """Ranks some triples, again and again if the model changes.

    The `splits` filter them, and so do they themselves and any `added` edges.
    """

    def __init__(
        self,
        dataset: Dataset,
        triples: np.ndarray,
        splits: Sequence[str] = SPLITS,
        added: np.ndarray = NO_EDGES,
    ) -> None:
        self.queries = both_ways(triples, dataset.relations)
        self.known = known_answers(dataset, self.queries, splits, np.concatenate([triples, added]))
        self.places = self.known.places(query_keys(self.queries, dataset.relations))

    def ranks(self, scorer: Scorer, mask: CandidateMask | None = None) -> np.ndarray:
        """float64 [2, n]: the rank of each tail, then of each head. Ties take their mean rank."""
        count, held = len(self.queries), sum(map(len, scorer.entities.spans()))
        counts, order = np.empty((count, 3), np.int64), np.argsort(self.places, kind="stable")
        with progress("ranking", count * held, "scores") as advance:
            for indexes in map(order.take, scorer.passes(self.queries[order, 1])):
                counts[indexes] = self._count(scorer, indexes, mask, advance).cpu().numpy()
        above, equal, broken = counts.T
        if broken.any():
            raise TrainingError(NOT_FINITE)
        return (1 + above + equal / 2).reshape(2, -1)

    def _count(
        self, scorer: Scorer, indexes: np.ndarray, mask: CandidateMask | None, advance: Callable
    ) -> Tensor:
        """Repeats of a query lie together in `indexes`, and share one row of scores."""
        asked, places = self.queries[indexes], self.places[indexes]
        queries = scorer.ask(asked[:, 0], asked[:, 1])
        targets = scorer.paired(queries, asked[:, 2])
        counts = torch.zeros(len(asked), 3, dtype=torch.int64, device=targets.device)
        counts[:, 2] = ~targets.isfinite()
        is_first = np.diff(places, prepend=-1) != 0
        bounds = np.append(np.flatnonzero(is_first), len(asked))
        rows = torch.from_numpy(is_first.cumsum() - 1).to(targets.device)
        queries, asked, places = queries.only(bounds[:-1]), asked[is_first], places[is_first]

        def visit(part: slice, ids: range, scores: Tensor) -> None:
            filter_known(scores, self.known, places[part], ids)  # the targets too
            if mask:
                scores.masked_fill_(mask(asked[part], ids).to(scores.device), -torch.inf)
            own = slice(bounds[part.start], bounds[part.stop])
            counts[own] += scorer.kernels.count_higher(scores, rows[own] - part.start, targets[own])
            advance((own.stop - own.start) * len(ids))

        scorer.sweep(queries, visit)
        return scorer.group.sum(counts)


def summarize(ranks: np.ndarray) -> dict[str, float]:
    return {name: float(values.mean()) for name, values in _measures(ranks).items()}


def scores_of(ranks: np.ndarray, popular: np.ndarray | None = None) -> dict[str, Any]:
    """For [sides, triples]: the means, their standard errors over the triples, and a baseline's."""
    count = ranks.shape[-1]
    by_triple = _measures(ranks.reshape(-1, count)).items()
    errors = {name: float(x.mean(0).std() / max(1, count - 1) ** 0.5) for name, x in by_triple}
    found = {**summarize(ranks), "triples": count, "standard_error": errors}
    return found if popular is None else {**found, "baseline": summarize(popular)}


def _measures(ranks: np.ndarray) -> dict[str, np.ndarray]:
    return {"mrr": 1 / ranks, "mean_rank": ranks, **{f"hits@{k}": ranks <= k for k in (1, 3, 10)}}


def filter_known(scores: Tensor, answers: Answers, places: np.ndarray, ids: range) -> None:
    """Take the known answers out of a block of scores."""
    rows, columns = answers.within(places, ids)
    scores.view(-1)[torch.from_numpy(rows * len(ids) + columns)] = -torch.inf


def triples_to_rank(run: RunFolder, split: str, limit: int | None = None) -> tuple[np.ndarray, int]:
    """All of a split or a fixed random sample, and the count that a warm start leaves out."""
    random, left_out = np.random.default_rng(0), 0
    kept, tickets = [NO_EDGES], [np.empty(0)]
    for triples in run.dataset.stream(split):
        if split != "train" and len(run.left_out):
            seen = np.isin(as_records(triples), as_records(run.left_out))
            triples, left_out = triples[~seen], left_out + int(seen.sum())
        kept.append(triples)
        tickets.append(random.random(len(triples)))
        if limit is not None and sum(map(len, kept)) > limit:
            drawn = np.concatenate(tickets)
            winners = np.sort(np.argpartition(drawn, limit)[:limit])
            kept, tickets = [np.concatenate(kept)[winners]], [drawn[winners]]
    return np.concatenate(kept), left_out


def choosing(dataset: Dataset, most: int) -> "Ranking":
    """A sample of the validation split, to choose options by. It reads no test triple."""
    triples = np.random.default_rng(0).permutation(dataset.triples("valid"))[:most]
    return Ranking(dataset, triples, BEFORE_TEST)


def quick_test_size(options: TrainOptions, dataset: Dataset) -> int:
    """The most test triples that `train` and `report` rank; the rest is left to `eval`."""
    return max(options.valid_triples, QUICK_TEST_SCORES // dataset.entities)


def as_records(triples: np.ndarray) -> np.ndarray:
    """Each triple as one value, for NumPy's set operations."""
    return np.ascontiguousarray(triples, np.int32).view("V12").ravel()
