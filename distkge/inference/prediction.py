"""The best answers to queries, the scores of triples, and an entity's neighbours."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from distkge.data.answers import Answers, both_ways, query_keys
from distkge.inference.graph import Graph
from distkge.inference.plan import HOST_BLOCK
from distkge.inference.ranking import NOT_FINITE, CandidateMask, filter_known
from distkge.inference.scoring import Scorer, pieces
from distkge.parallel.group import Group
from distkge.support.console import progress
from distkge.support.errors import TrainingError
from distkge.tables.reader import TableReader, cut, look_up

Known = Callable[[np.ndarray], Answers]


def predict(
    graph: Graph,
    scorer: Scorer,
    queries: np.ndarray,
    top: int,
    known: Known | None,
    mask: CandidateMask | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Ids and scores [queries, top] for (anchor, direction). Where candidates run out, -inf.

    What is `known` is left out, and so is the anchor, unless its relation has self-loops.
    """

    def answer(asked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        answers = known(asked) if known else None
        places = answers and answers.places(query_keys(asked, graph.relations))
        selves = np.where(graph.has_loops[asked[:, 1] % graph.relations], -1, asked[:, 0])
        best = Best(len(asked), top, scorer.group.device)

        def visit(part: slice, ids: range, scores: Tensor) -> None:
            if answers and places is not None:
                filter_known(scores, answers, places[part], ids)
            if mask:
                scores.masked_fill_(mask(asked[part], ids).to(scores.device), -torch.inf)
            _leave_out(scores, selves[part], ids)
            best.add(part, ids, scores)
            advance(scores.numel())

        scorer.sweep(scorer.ask(asked[:, 0], asked[:, 1]), visit)
        return best.result()

    ids, scores = np.empty((len(queries), top), np.int64), np.empty((len(queries), top), np.float32)
    with progress("predicting", len(queries) * graph.entities, "scores") as advance:
        for indexes in scorer.passes(queries[:, 1], top):
            ids[indexes], scores[indexes] = answer(queries[indexes])
    return ids, scores + np.float32(scorer.model.margin)


def score(scorer: Scorer, triples: np.ndarray, both: bool = False) -> np.ndarray:
    """With `both`, the mean of a triple's scores as a tail's query and as a head's."""
    if both := both and scorer.reciprocal:
        triples = both_ways(triples, scorer.relations.count // 2)
    scores = np.empty(len(triples), np.float32)
    with progress("scoring", len(triples), "triples") as advance:
        for indexes in scorer.passes(triples[:, 1]):
            anchors, directions, targets = triples[indexes].T
            queries = scorer.ask(anchors, directions, swept=False)
            scores[indexes] = scorer.paired(queries, targets).cpu().numpy()
            advance(len(indexes))
    return (scores.reshape(2, -1).mean(0) if both else scores) + np.float32(scorer.model.margin)


def neighbors(
    entities: TableReader, ones: np.ndarray, top: int, mask: CandidateMask | None, group: Group
) -> tuple[np.ndarray, np.ndarray]:
    """For each entity, the ids and cosines of the others that are nearest."""
    directions, best = normalize(look_up(entities, ones, group)), Best(len(ones), top, group.device)
    height, step = (
        HOST_BLOCK[0],
        HOST_BLOCK[1] // max(entities.width, min(len(ones), HOST_BLOCK[0])),
    )
    for span, piece in pieces(entities):
        for ids, rows in zip(cut(span, step), piece.split(step), strict=True):
            rows = rows.to(group.device)
            lengths = rows.norm(dim=1).clamp(min=1e-30)
            for part in (slice(at, at + height) for at in range(0, len(ones), height)):
                cosines = directions[part] @ rows.T / lengths
                if mask:
                    cosines.masked_fill_(mask(ones[part], ids).to(group.device), -torch.inf)
                _leave_out(cosines, ones[part], ids)
                best.add(part, ids, cosines)
    return best.result()


def _leave_out(scores: Tensor, ones: np.ndarray, ids: range) -> None:
    """Take one entity out of each row of a block, if it is among its candidates."""
    if len(rows := np.flatnonzero((ids.start <= ones) & (ones < ids.stop))):
        scores.view(-1)[torch.from_numpy(rows * len(ids) + ones[rows] - ids.start)] = -torch.inf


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
