"""The best answers to queries, the scores of triples, and an entity's neighbours."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from distkge.data.answers import query_keys
from distkge.data.dataset import Dataset
from distkge.inference.ranking import NOT_FINITE, CandidateMask, filter_known, known_answers
from distkge.inference.scoring import Scorer, pieces
from distkge.parallel.group import Group
from distkge.support.console import progress
from distkge.support.errors import TrainingError
from distkge.tables.reader import TableReader, look_up


def predict(
    dataset: Dataset,
    scorer: Scorer,
    queries: np.ndarray,
    top: int,
    known: bool,
    mask: CandidateMask | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Ids and scores [queries, top] for (anchor, direction). Where candidates run out, -inf."""

    def answer(asked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        answers = None if known else known_answers(dataset, asked)
        places = answers and answers.places(query_keys(asked, dataset.relations))
        best = Best(len(asked), top, scorer.group.device)

        def visit(part: slice, ids: range, scores: Tensor) -> None:
            if answers and places is not None:
                filter_known(scores, answers, places[part], ids)
            if mask:
                scores.masked_fill_(mask(asked[part], ids).to(scores.device), -torch.inf)
            best.add(part, ids, scores)
            advance(scores.numel())

        scorer.sweep(scorer.ask(asked[:, 0], asked[:, 1]), visit)
        return best.result()

    ids, scores = np.empty((len(queries), top), np.int64), np.empty((len(queries), top), np.float32)
    with progress("predicting", len(queries) * dataset.entities, "scores") as advance:
        for indexes in scorer.passes(queries[:, 1], top):
            ids[indexes], scores[indexes] = answer(queries[indexes])
    return ids, scores + np.float32(scorer.model.margin)


def score(scorer: Scorer, triples: np.ndarray) -> np.ndarray:
    scores = np.empty(len(triples), np.float32)
    with progress("scoring", len(triples), "triples") as advance:
        for indexes in scorer.passes(triples[:, 1]):
            heads, relations, tails = triples[indexes].T
            scores[indexes] = (
                scorer.paired(scorer.ask(heads, relations, swept=False), tails).cpu().numpy()
            )
            advance(len(indexes))
    return scores + np.float32(scorer.model.margin)


def neighbors(
    entities: TableReader, one: int, top: int, group: Group
) -> tuple[np.ndarray, np.ndarray]:
    """The ids and cosines of the other entities that are nearest."""
    direction = normalize(look_up(entities, np.array([one]), group))[0]
    best = Best(1, top, group.device)
    for ids, rows in pieces(entities):
        rows = rows.to(group.device)
        cosines = rows @ direction / rows.norm(dim=1).clamp(min=1e-30)
        if one in ids:
            cosines[one - ids.start] = -torch.inf
        best.add(slice(1), ids, cosines[None])
    found, values = best.result()
    return found[0], values[0]


class Best:
    """Each query's highest scores so far, and the ids of their candidates."""

    def __init__(self, queries: int, top: int, device: torch.device) -> None:
        self._scores = torch.full((queries, top), -torch.inf, dtype=torch.float32, device=device)
        self._ids = torch.zeros(queries, top, dtype=torch.int64, device=device)

    def add(self, part: slice, ids: range, scores: Tensor) -> None:
        top = self._ids.shape[1]
        found, places = scores.topk(min(top, len(ids)))
        merged, order = torch.cat([self._scores[part], found], 1).sort(descending=True, stable=True)
        self._scores[part] = merged[:, :top]
        both = torch.cat([self._ids[part], places + ids.start], 1)
        self._ids[part] = both.gather(1, order[:, :top])

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        scores = self._scores.cpu().numpy()
        if not (scores < np.inf).all():  # NaN and infinity sort to the top
            raise TrainingError(NOT_FINITE)
        return self._ids.cpu().numpy(), scores
