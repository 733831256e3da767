"""The training edges by query: to mask the negatives that are true, and to weigh by frequency."""

import numpy as np
from numba import uint64

from distkge.data.answers import Answers, both_ways, query_keys
from distkge.data.dataset import Dataset
from distkge.options import TrainOptions
from distkge.support.jit import inline, kernel

BYTES_PER_EDGE = 130  # while the index is built
SLOTS = 1 << 13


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
    marks = np.zeros((len(negatives), edges, negatives.shape[1]), bool)
    _mark(keys.reshape(-1, edges), np.ascontiguousarray(negatives), *known, marks)
    return marks.reshape(*anchors.shape, -1)


@inline
def _search(ordered: np.ndarray, values: np.ndarray, places: np.ndarray) -> None:
    """Each value's place, if it is there. All halve together, so that their reads overlap."""
    places[:], size = 0, len(ordered)
    while size > 1:
        half = size // 2
        for i in range(len(values)):
            places[i] += uint64(half * (ordered[places[i] + uint64(half)] <= values[i]))
        size -= half


@kernel("void(i8[:, ::1], i4[:, ::1], i8[::1], i8[::1], i8[::1], b1[:, :, ::1])")
def _mark(
    queries: np.ndarray,
    negatives: np.ndarray,
    keys: np.ndarray,
    pairs: np.ndarray,
    offsets: np.ndarray,
    marks: np.ndarray,
) -> None:
    count = negatives.shape[1]
    places, found = np.empty(queries.shape[1], np.uint64), np.empty(count, np.uint64)
    # A hash table of a group's negatives: firsts[slot] is one, and later[j] the one after j.
    firsts, later = np.full(SLOTS, -1, np.int32), np.empty(count, np.int32)
    sought = np.empty(count, np.int64)
    for group in range(len(queries) if len(keys) else 0):
        ids = negatives[group]
        for j, one in enumerate(ids):
            later[j], firsts[one & (SLOTS - 1)] = firsts[one & (SLOTS - 1)], j
        _search(keys, queries[group], places)
        for i in range(len(places)):
            place = np.intp(places[i])
            if keys[place] != queries[group, i]:
                continue
            answers, row = pairs[offsets[place] : offsets[place + 1]], marks[group, i]
            if len(answers) > 8 * count:  # a hub: look up each negative among its answers
                for j in range(count):
                    sought[j] = (place << 32) + ids[j]
                _search(answers, sought, found)
                for j in range(count):
                    row[j] = answers[found[j]] == sought[j]
                continue
            for pair in answers:
                j = firsts[pair & (SLOTS - 1)]
                while j >= 0:
                    row[j] |= ids[j] == pair & 0xFFFFFFFF
                    j = later[j]
        for one in ids:
            firsts[one & (SLOTS - 1)] = -1
