"""The best new pairs of a whole relation, and the best relations for a pair."""

import numpy as np
import torch
from torch import Tensor

from distkge.data.dataset import SPLITS
from distkge.data.keys import KeySet
from distkge.data.patterns_scan import pair_keys, split_keys
from distkge.inference import prediction
from distkge.inference.graph import Graph
from distkge.inference.ranking import NOT_FINITE
from distkge.inference.scoring import Scorer
from distkge.support.console import progress
from distkge.support.errors import TrainingError
from distkge.tables.reader import look_up

SIDES = 736, 4096  # of a block of scores, on a CPU and on a card
GATHERED = 48  # a workspace's bytes for each value of the rows that are gathered on one side


def best_pairs(
    graph: Graph, scorer: Scorer, relation: int, top: int, include_known: bool, typed: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Heads, tails and their scores by both directions. An undirected pair is listed once."""
    directions, side = (
        (relation, relation + graph.relations),
        SIDES[scorer.group.device.type == "cuda"],
    )
    tails, heads = (graph.answering(x) if typed else np.arange(graph.entities) for x in directions)
    forward, backward = map(scorer.relation, directions)
    known = KeySet(_known_pairs(graph, relation) if not include_known else np.empty(0, np.int64))
    keys, scores, floor = np.empty(0, np.int64), np.empty(0, np.float32), -np.inf

    def blocks(ids: np.ndarray, direction: int, own: Tensor, other: Tensor) -> list[tuple]:
        """Ids; their queries; and themselves as the other direction's candidates."""
        rows = look_up(scorer.entities, ids, scorer.group).split(side)
        made = (
            (scorer.vectors(x, direction, own)[None], scorer.seen(x, other)[None]) for x in rows
        )
        return [(ids[i * side : (i + 1) * side], *pair) for i, pair in enumerate(made)]

    def offer(firsts: np.ndarray, seconds: np.ndarray, block: Tensor) -> None:
        nonlocal keys, scores, floor
        if not (highest := block.amax(1).cpu().numpy()).max() < np.inf:
            raise TrainingError(NOT_FINITE)
        if not (is_hopeful := highest > floor).any():
            return
        firsts, block = firsts[is_hopeful], block[torch.from_numpy(is_hopeful)]
        rows, columns = (block > floor).nonzero(as_tuple=True)
        head, tail = firsts[rows.cpu().numpy()], seconds[columns.cpu().numpy()]
        is_new = (head != tail) | graph.has_loops[relation]
        is_new &= (head <= tail) | (relation not in graph.dataset.undirected)
        is_new[known.find(pairs := pair_keys(head, tail))[0]] = False
        keys = np.append(keys, pairs[is_new])
        scores = np.append(scores, block[rows, columns].cpu().numpy()[is_new])
        if len(scores) >= top:
            best = np.argpartition(-scores, top - 1)[:top]
            keys, scores, floor = keys[best], scores[best], float(scores[best].min())

    step = side * max(1, scorer.plan.workspace // (GATHERED * side * scorer.entities.width))
    exact, comparator = scorer.kernels.exact_scores, scorer.model.comparator
    with progress("scoring", len(heads) * len(tails), "pairs") as advance:
        for some_heads in np.split(heads, range(step, len(heads), step)) if len(heads) else ():
            by_head = blocks(some_heads, directions[0], forward, backward)
            for some_tails in np.split(tails, range(step, len(tails), step)) if len(tails) else ():
                for seconds, from_tails, as_tails in blocks(
                    some_tails, directions[1], backward, forward
                ):
                    for firsts, from_heads, as_heads in by_head:
                        block = exact(from_heads, as_tails, comparator)[0]
                        if scorer.reciprocal:
                            block.add_(exact(as_heads, from_tails, comparator)[0]).mul_(0.5)
                        offer(firsts, seconds, block)
                        advance(block.numel())
    order = np.lexsort((keys, -scores))
    return *split_keys(keys[order]), scores[order] + np.float32(scorer.model.margin)


def best_relations(
    graph: Graph, scorer: Scorer, head: int, tail: int, top: int, include_known: bool, typed: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Relations that could join the two, and their scores by both directions."""
    every = np.arange(graph.relations)
    triples = np.stack([np.full_like(every, head), every, np.full_like(every, tail)], 1)
    is_open = graph.has_loops | (head != tail)
    if typed:
        is_open &= ~graph.misfits(triples[:, 0], every)
        is_open &= ~graph.misfits(triples[:, 2], every + graph.relations)
    if not include_known:
        known = graph.known(triples)
        places = known.places(2 * graph.relations * head + every)
        is_open[known.within(places, range(tail, tail + 1))[0]] = False
    scores = prediction.score(scorer, triples[is_open], both=True)
    order = np.argsort(-scores, kind="stable")[:top]
    return every[is_open][order], scores[order]


def _known_pairs(graph: Graph, relation: int) -> np.ndarray:
    pieces = (triples for split in SPLITS for triples in graph.dataset.stream(split))
    own = np.concatenate([*(x[x[:, 1] == relation] for x in pieces), graph.added])
    return pair_keys(*own[own[:, 1] == relation, ::2].T)
