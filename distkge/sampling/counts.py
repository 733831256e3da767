"""How often each entity is the answer, on each side, of each group of relations in train.

The counts are in a hash table of bounded size. A slot has a count's logarithm in its high byte,
and a fingerprint of the key below. A key has two slots, and the higher count wins a slot. So only
small counts are lost, and tables that were filled apart are merged by their maximum.
"""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

from distkge.data.dataset import Cell, Dataset
from distkge.data.writer import Grid
from distkge.parallel.group import Group
from distkge.sampling.counter import bits
from distkge.support.ahead import ahead
from distkge.support.console import progress
from distkge.support.jit import inline, kernel

MOST_SLOTS = 1 << 25
STEPS = 8  # of the logarithm, to a doubling: a count is right to 4%
COUNTS = np.append(0, 2 ** (np.arange(255) / STEPS)).astype(np.float32)  # by a slot's high byte
PIECE = 1 << 22


def slots_for(edges: int) -> int:
    return min(MOST_SLOTS, 1 << (4 * edges + 4096).bit_length())


def count_answers(dataset: Dataset, groups: np.ndarray, group: Group) -> np.ndarray:
    """Collective: the table, for `count_of`. Each worker counts a share of the entities."""
    table = np.zeros(slots_for(dataset.sizes["train"]), np.uint32)
    work = list(_stripes(dataset))[group.rank :: group.size]
    tasks = (partial(_tally, dataset, groups, *one) for one in work)
    threads = min(4, torch.get_num_threads())
    with (
        group.sharing_errors(),
        ThreadPoolExecutor(threads) as pool,
        progress("counting answers", len(work), "parts") as advance,
    ):
        for keys, counts in ahead(tasks, pool, threads):
            _insert(table, keys, counts)
            advance(1)
    for start in range(0, len(table) * (group.size > 1), PIECE):
        piece = table[start : start + PIECE]
        piece[:] = group.maximum(torch.from_numpy(piece.astype(np.int64))).numpy()
    return table


def _stripes(dataset: Dataset) -> Iterator[tuple[int, range, list[Cell]]]:
    """A side, a range of ids, and the cells that may have those as answers on that side."""
    grid = Grid.fitting(dataset.entities, dataset.sizes["train"])
    for side in 0, 1:
        near = defaultdict(list)
        for cell in dataset.cells("train"):
            ids = cell.heads if side else cell.tails
            first, last = grid.stripe_of(np.array([ids[0], ids[-1]]))
            for stripe in range(first, last + 1):
                near[stripe].append(cell)
        yield from ((side, grid.stripe(stripe), cells) for stripe, cells in near.items())


def _tally(
    dataset: Dataset, groups: np.ndarray, side: int, ids: range, cells: list[Cell]
) -> tuple[np.ndarray, np.ndarray]:
    keys = []
    for triples in (dataset.read(cell).triples for cell in cells):
        answers = triples[:, 0 if side else 2]
        found = (2 * groups[triples[:, 1]].astype(np.int64) + side << 32) + answers
        keys.append(found[(ids.start <= answers) & (answers < ids.stop)])
    return np.unique(np.concatenate(keys), return_counts=True)


@inline
def _slots(table: np.ndarray, key: int) -> tuple[int, int, int]:
    """A key's two slots, which share a cache line, and its fingerprint."""
    hashed = bits(0, key)
    first = hashed >> 28 & len(table) - 1
    return first, first ^ (hashed >> 24 & 15 | 1), hashed & 0xFFFFFF


@inline
def count_of(table: np.ndarray, group: int, side: int, answer: int) -> float:
    """0 if the entity is no answer there, or its count was lost."""
    first, second, fingerprint = _slots(table, (2 * np.int64(group) + side << 32) + answer)
    one, other = np.int64(table[first]), np.int64(table[second])
    found = one if one & 0xFFFFFF == fingerprint else other
    return COUNTS[found >> 24] if found & 0xFFFFFF == fingerprint else COUNTS[0]


@kernel("void(u4[::1], i8[::1], i8[::1])")
def _insert(table: np.ndarray, keys: np.ndarray, counts: np.ndarray) -> None:
    for i in range(len(keys)):
        first, second, fingerprint = _slots(table, keys[i])
        entry = min(255, 1 + int(np.rint(STEPS * np.log2(counts[i])))) << 24 | fingerprint
        table[first], table[second] = max(table[first], entry), max(table[second], entry)
