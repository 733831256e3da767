"""The training edges by query: to mask the negatives that are true, and to weigh by frequency."""

import numpy as np

from distkge.data.answers import Answers, both_ways, query_keys
from distkge.data.dataset import Dataset
from distkge.options import TrainOptions
from distkge.support.jit import kernel

BYTES_PER_EDGE = 130  # while the index is built
SIEVE = 1 << 14


def is_needed(options: TrainOptions) -> bool:
    return options.mask == "known" or options.frequency_weights


def known_edges(dataset: Dataset) -> Answers:
    return Answers.of(both_ways(dataset.triples("train"), dataset.relations), dataset.relations)


def frequency_weights(triples: np.ndarray, known: Answers, relations: int) -> np.ndarray:
    """1 / sqrt(n(h, r) + n(r, t) + 6), scaled to a mean of 1."""
    keys = query_keys(both_ways(triples, relations), relations)
    places = known.places(keys)
    counts = known.offsets[places + 1] - known.offsets[places]
    weights = 1 / np.sqrt(np.reshape(counts, (2, -1)).sum(0) + 6)
    return weights / weights.mean()


def known_negatives(
    entity_ids: np.ndarray, relation_ids: np.ndarray, known: Answers, relations: int
) -> np.ndarray:
    """bool [steps, chunks, 2, edges, negatives], for relation_ids [steps, chunks, edges]."""
    edges = relation_ids.shape[-1]
    directions = relation_ids[:, :, None] + np.array([[0], [relations]])
    anchors, negatives = entity_ids[..., :edges], entity_ids[..., edges:]
    keys = query_keys(np.stack([anchors.ravel(), directions.ravel()], 1), relations)
    negatives = negatives.reshape(-1, negatives.shape[-1])
    order = negatives.argsort(1)
    ordered = np.take_along_axis(negatives, order, 1)
    marks = np.zeros((len(negatives), edges, negatives.shape[1]), bool)
    _mark(keys.reshape(-1, edges), ordered, order, *known, marks)
    return marks.reshape(*anchors.shape, -1)


@kernel("void(i8[:, ::1], i4[:, ::1], i8[:, ::1], i8[::1], i8[::1], i8[::1], b1[:, :, ::1])")
def _mark(
    queries: np.ndarray,
    ordered: np.ndarray,
    order: np.ndarray,
    keys: np.ndarray,
    pairs: np.ndarray,
    offsets: np.ndarray,
    marks: np.ndarray,
) -> None:
    count = ordered.shape[1]
    sieve = np.zeros(SIEVE, np.bool_)
    for group in range(len(queries) if len(keys) else 0):
        negatives = ordered[group]
        sieve[:] = False
        for one in negatives:
            sieve[one & (SIEVE - 1)] = True
        for i, key in enumerate(queries[group]):
            place = np.searchsorted(keys, key) if keys[0] <= key <= keys[-1] else 0
            if keys[place] != key:
                continue
            answers = pairs[offsets[place] : offsets[place + 1]]
            if len(answers) > 32 * count:  # a hub: look up each negative among its answers
                for j in range(count):
                    pair = (place << 32) + negatives[j]
                    found = answers[min(np.searchsorted(answers, pair), len(answers) - 1)]
                    marks[group, i, order[group, j]] = found == pair
                continue
            for pair in answers:
                if sieve[pair & (SIEVE - 1)]:
                    j = int(np.searchsorted(negatives, np.int32(pair & 0xFFFFFFFF)))
                    while j < count and negatives[j] == pair & 0xFFFFFFFF:
                        marks[group, i, order[group, j]] = True
                        j += 1
