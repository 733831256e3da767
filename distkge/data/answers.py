"""The known answers to queries: for filtered ranking, and for masking negatives.

An edge (h, r, t) answers two queries: (h, r) with t, and (t, R + r) with h. We call r and R + r
its directions, and a query's key is anchor * 2R + direction.
"""

from typing import NamedTuple

import numpy as np

from distkge.data.keys import expand


def both_ways(triples: np.ndarray, relations: int) -> np.ndarray:
    """[2n, 3]: (anchor, direction, answer) for the tail of each triple, then for each head."""
    return np.concatenate([triples, triples[:, ::-1] + np.array([0, relations, 0], triples.dtype)])


def query_keys(queries: np.ndarray, relations: int) -> np.ndarray:
    return queries[:, 0].astype(np.int64) * (2 * relations) + queries[:, 1]


class Answers(NamedTuple):
    keys: np.ndarray  # int64, sorted and distinct
    pairs: np.ndarray  # int64, sorted and distinct: (place of the key << 32) + answer
    offsets: np.ndarray  # int64: the pairs of key i are offsets[i] to offsets[i + 1]

    @classmethod
    def of(cls, queries: np.ndarray, relations: int) -> "Answers":
        keys, places = np.unique(query_keys(queries, relations), return_inverse=True)
        pairs = np.sort((places << 32) + queries[:, 2])
        pairs = pairs[np.diff(pairs, prepend=-1) != 0]
        return cls(keys, pairs, np.searchsorted(pairs, np.arange(len(keys) + 1) << 32))

    def places(self, keys: np.ndarray) -> np.ndarray:
        """Where the keys are; -1 for those with no answer."""
        places = np.searchsorted(self.keys, keys)
        return np.where(np.append(self.keys, -1)[places] == keys, places, -1)

    def within(self, places: np.ndarray, ids: range) -> tuple[np.ndarray, np.ndarray]:
        """The answers that lie among ids, as (index into places, index into ids)."""
        first = np.searchsorted(self.pairs, (places << 32) + ids.start)
        counts = np.searchsorted(self.pairs, (places << 32) + ids.stop) - first
        rows, offsets = expand(counts)
        return rows, (self.pairs[first[rows] + offsets] & 0xFFFFFFFF) - ids.start

    def of_query(self, key: int) -> np.ndarray:
        at = self.keys.searchsorted(key)
        is_known = at < len(self.keys) and self.keys[at] == key
        return self.pairs[self.offsets[at] : self.offsets[at + is_known]] & 0xFFFFFFFF
