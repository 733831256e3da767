"""Orders a window's edges by relation: into tiles of one, and into chunks of as few as possible."""

import numpy as np

from distkge.support.jit import kernel


def relation_groups(shares: np.ndarray, least: float) -> np.ndarray:
    """Each relation's group, given its share of the edges.

    Relations with less than `least` are pooled with others of their size, until they have it.
    """
    order = np.argsort(shares, kind="stable")
    is_rare = shares[order] < least
    pools = (shares[order].cumsum() / least).astype(np.int64) * is_rare
    groups = np.empty(len(shares), np.int32)
    groups[order] = np.where(is_rare, pools, pools.max() + (~is_rare).cumsum())
    return groups


def tiled(edges: np.ndarray, size: int, random: np.random.Generator) -> np.ndarray:
    """[tiles, size, 4] in random order, each of one relation, and padded with -1."""
    if size == 1:
        return edges[:, None]
    tiles = -(-np.bincount(edges[:, 1]) // size)
    return _dealt(edges[:, None], edges[:, 1], tiles * size, size, random)[:, :, 0]


def chunked(
    tiles: np.ndarray, groups: np.ndarray, size: int, random: np.random.Generator
) -> np.ndarray:
    """The tiles again, so that each run of `size` spans few groups of relations, mostly one.

    The runs are in random order. One of them is filled up with tiles of padding.
    """
    keys = random.permutation(groups.max() + 1).astype(np.int32)[groups][tiles[:, 0, 1]]
    return _dealt(tiles, keys, np.bincount(keys), size, random).reshape(-1, *tiles.shape[1:])


def _dealt(
    items: np.ndarray, keys: np.ndarray, rooms: np.ndarray, size: int, random: np.random.Generator
) -> np.ndarray:
    """[runs, size, ...]: the items sorted by key, each key given its room, and cut into runs."""
    out = np.full((-(-int(rooms.sum()) // size), size, *items.shape[1:]), -1, np.int32)
    width = items.shape[1] * items.shape[2]
    flat = items.reshape(len(items), width), out.reshape(len(out), size, width)
    _deal(flat[0], keys, rooms.cumsum() - rooms, random.permutation(len(out)), flat[1])
    return out


@kernel("void(i4[:, ::1], i4[:], i8[::1], i8[::1], i4[:, :, ::1])")
def _deal(
    items: np.ndarray, keys: np.ndarray, cursors: np.ndarray, order: np.ndarray, out: np.ndarray
) -> None:
    for i in range(len(items)):
        run, seat = divmod(cursors[keys[i]], out.shape[1])
        cursors[keys[i]] += 1
        for column in range(items.shape[1]):
            out[order[run], seat, column] = items[i, column]
