"""The best answers to queries, the scores of triples, and an entity's neighbours."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from distkge.console import progress
from distkge.data.answers import query_keys
from distkge.data.dataset import Dataset
from distkge.errors import TrainingError
from distkge.inference.ranking import BLOCK_FLOATS, NOT_FINITE, Barred, known_answers, strike
from distkge.inference.scoring import Scorer, pieces
from distkge.parallel.group import Group
from distkge.parallel.rows import Rows, cut, look_up

Block = tuple[np.ndarray, range, Tensor]  # indexes of queries, ids of candidates, scores


def predict(
    dataset: Dataset,
    scorer: Scorer,
    queries: np.ndarray,
    top: int,
    known: bool,
    barred: Barred | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Ids and scores [queries, top] for (anchor, direction). Where candidates run out, -inf."""

    def blocks(asked: np.ndarray) -> Iterator[Block]:
        answers = None if known else known_answers(dataset, asked)
        places = answers and answers.places(query_keys(asked, dataset.relations))
        for indexes, ids, scores in scorer.sweep(scorer.ask(asked[:, 0], asked[:, 1])):
            if answers and places is not None:
                strike(scores, answers, places[indexes], ids)
            if barred:
                scores.masked_fill_(barred(asked[indexes], ids).to(scores.device), -torch.inf)
            bar.update(scores.numel())
            yield indexes, ids, scores

    with progress("predicting", len(queries) * dataset.entities, "scores") as bar:
        parts = cut(range(len(queries)), max(1, BLOCK_FLOATS // (scorer.entities.width + top)))
        found = [_best(blocks(queries[part]), len(part), top, scorer.group) for part in parts]
    ids, scores = map(np.concatenate, zip(*found, strict=True))
    return ids, scores + np.float32(scorer.model.margin)


def score(scorer: Scorer, triples: np.ndarray) -> np.ndarray:
    scores = np.empty(len(triples), np.float32)
    with progress("scoring", len(triples), "triples") as bar:
        for part in cut(range(len(triples)), BLOCK_FLOATS // scorer.entities.width):
            heads, relations, tails = triples[part].T
            scores[part] = scorer.paired(scorer.ask(heads, relations), tails).cpu().numpy()
            bar.update(len(part))
    return scores + np.float32(scorer.model.margin)


def neighbors(entities: Rows, one: int, top: int, group: Group) -> tuple[np.ndarray, np.ndarray]:
    """The ids and cosines of the other entities that are nearest."""
    direction = normalize(look_up(entities, np.array([one]), group))[0]

    def blocks() -> Iterator[Block]:
        for ids, rows in pieces(entities, group.device):
            cosines = rows @ direction / rows.norm(dim=1).clamp(min=1e-30)
            if one in ids:
                cosines[one - ids.start] = -torch.inf
            yield np.zeros(1, int), ids, cosines[None]

    ids, cosines = _best(blocks(), 1, top, group)
    return ids[0], cosines[0]


def _best(
    blocks: Iterable[Block], count: int, top: int, group: Group
) -> tuple[np.ndarray, np.ndarray]:
    best = torch.full((count, top), -torch.inf, device=group.device)
    best_ids = torch.zeros(count, top, dtype=torch.int64, device=group.device)
    for indexes, ids, scores in blocks:
        found, places = scores.topk(min(top, len(ids)))
        merged, order = torch.cat([best[indexes], found], 1).sort(descending=True, stable=True)
        best[indexes] = merged[:, :top]
        best_ids[indexes] = torch.cat([best_ids[indexes], places + ids.start], 1).gather(
            1, order[:, :top]
        )
    if best.isnan().any() or best.isposinf().any():  # they sort to the top
        raise TrainingError(NOT_FINITE)
    return best_ids.cpu().numpy(), best.cpu().numpy()
