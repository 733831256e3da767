"""Evaluation other than ranking against all entities: among given candidates, and of lists."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from distkge.data.answers import Answers, query_keys
from distkge.data.dataset import SPLITS
from distkge.inference import prediction
from distkge.inference.graph import Graph
from distkge.inference.ranking import NOT_FINITE, known_answers
from distkge.inference.scoring import Scorer
from distkge.support.errors import TrainingError
from distkge.tables.reader import cut, look_up

GATHERED = 40  # a workspace's bytes for each value of the candidates' rows

Given = tuple[np.ndarray, np.ndarray]  # (anchor, direction, target) [n, 3], and candidates [n, k]


def ranks_among(scorer: Scorer, queries: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """As OGB ranks: with no filter, and ties at their mean rank. A candidate of -1 is none."""
    ids, found = np.hstack([queries[:, 2:], candidates]), np.empty(len(queries))
    step = max(1, scorer.plan.workspace // (GATHERED * ids.shape[1] * scorer.entities.width))
    order = np.argsort(queries[:, 1], kind="stable")
    for part in (order[some.start : some.stop] for some in cut(range(len(order)), step)):
        asked = scorer.ask(queries[part, 0], queries[part, 1], swept=False)
        rows = look_up(scorer.entities, ids[part].clip(min=0).ravel(), scorer.group)
        rows = rows.unflatten(0, (len(part), -1))
        seen = torch.cat([scorer.seen(rows[run.start : run.stop], x) for run, x in asked.views])
        scores = scorer.kernels.exact_scores(asked.vectors[:, None], seen, scorer.model.comparator)
        own, rivals = np.split(scores[:, 0].cpu().numpy(), [1], 1)
        if np.isnan(rivals).any() or not np.isfinite(own).all():
            raise TrainingError(NOT_FINITE)
        found[part] = 1 + (((rivals > own) + (rivals == own) / 2) * (candidates[part] >= 0)).sum(1)
    return found


def recommendation(
    graph: Graph,
    scorer: Scorer,
    triples: np.ndarray,
    split: str | None,
    cuts: Sequence[int],
    trained: np.ndarray,
) -> dict[str, float]:
    """Recall and NDCG at each k, as means over the lists: one of tails for each head and relation.

    A list leaves out the answers of the other splits, the held-out triples that an earlier run
    `trained` on, and entities of the wrong type.
    """
    wanted = Answers.of(triples, graph.relations)
    queries = np.stack(np.divmod(wanted.keys, 2 * graph.relations), 1)
    others = [x for x in SPLITS if x != split] if split else SPLITS[:1]
    more = np.concatenate([graph.added, trained]) if split else graph.added
    known = partial(known_answers, graph.dataset, splits=others, more=more)
    mask, top = graph.type_mask() if graph.types else None, min(max(cuts), graph.entities)
    ids, scores = prediction.predict(graph, scorer, queries, top, known, mask)
    places = wanted.places(query_keys(queries, graph.relations))
    hits = np.isin((places[:, None] << 32) + ids, wanted.pairs) & (scores > -np.inf)
    gains, counts, found = 1 / np.log2(np.arange(top) + 2), np.diff(wanted.offsets), {}
    for k in cuts:
        ideal = gains[:k].cumsum()[counts.clip(max=k) - 1]
        found[f"recall@{k}"] = float((hits[:, :k].sum(1) / counts).mean())
        found[f"ndcg@{k}"] = float((hits[:, :k] @ gains[:k] / ideal).mean())
    return found | {"lists": len(queries)}
