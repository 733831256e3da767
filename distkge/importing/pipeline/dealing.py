"""Final entity ids: a shuffle in which equal ranges of ids have about equal total degree."""

import heapq

import numpy as np

BLOCKS = 48  # so that 2, 3, 4, 6, 8, 12, 16 and 24 partitions are made of whole blocks
MAX_HUBS = 1 << 14
GOLDEN = (5**0.5 - 1) / 2


def deal(degrees: np.ndarray) -> np.ndarray:
    """The id of each entity, given their degrees in a random order.

    Hubs go, largest first, to the lightest block of ids, and are spread evenly within it.
    The other entities fill the gaps in the order given.
    """
    count = len(degrees)
    hubs = _largest(degrees, min(count // 2, MAX_HUBS))
    ordinary = (degrees.sum() - degrees[hubs].sum()) / (count - len(hubs))
    bounds = [count * block // BLOCKS for block in range(BLOCKS + 1)]
    sizes = np.diff(bounds).tolist()
    # A block starts out full of ordinary entities, and each hub takes the place of one.
    lightest = [(0.0, block * GOLDEN % 1, block) for block in range(BLOCKS) if sizes[block]]
    heapq.heapify(lightest)
    members: list[list[int]] = [[] for _ in range(BLOCKS)]
    for hub, degree in zip(hubs.tolist(), degrees[hubs].tolist(), strict=True):
        load, phase, block = heapq.heappop(lightest)
        members[block].append(hub)
        if len(members[block]) < sizes[block]:
            heapq.heappush(lightest, (load + (degree - ordinary) / sizes[block], phase, block))

    ids = np.full(count, -1, np.int32)
    free = np.ones(count, bool)
    for block, its_hubs in enumerate(members):
        # Steps of the golden ratio keep the largest hubs of a block far apart.
        turns = np.argsort((np.arange(len(its_hubs)) + block) * GOLDEN % 1)
        places = bounds[block] + np.arange(len(its_hubs)) * sizes[block] // max(len(its_hubs), 1)
        ids[np.array(its_hubs, np.int64)[turns]] = places
        free[places] = False
    ids[ids < 0] = np.arange(count, dtype=np.int32)[free]
    return ids


def _largest(degrees: np.ndarray, count: int) -> np.ndarray:
    """The indices of the largest degrees, in falling order."""
    if not count:
        return np.empty(0, np.int64)
    least = np.partition(degrees, -count)[-count]
    above, tied = np.flatnonzero(degrees > least), np.flatnonzero(degrees == least)
    needed = count - len(above)
    # Ties are taken from all along the order, so that those left over stay evenly spread.
    chosen = np.concatenate([above, tied[np.arange(needed) * len(tied) // needed]])
    return chosen[np.argsort(-degrees[chosen], kind="stable")]
