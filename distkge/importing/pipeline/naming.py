"""Turns names into provisional ids, which depend only on the set of names."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distkge.data.hashing import hash_names, mix
from distkge.data.writer import MAX_ENTITIES, MAX_RELATIONS
from distkge.importing.pipeline.arrays import columns_of
from distkge.importing.pipeline.spill import HASH_BINS, Spill, Workspace, hash_bins
from distkge.importing.readers.rows import mask
from distkge.support.errors import UserError

MAX_TYPES = 1_000_000
ENTITY_BYTES = 40  # the most that any later pass holds in memory for each entity


@dataclass
class Graph:
    """All the input in provisional ids: entities in order of hash, relations in order of name."""

    edges: Spill  # head, relation, tail, split, [weight]; the edges of a pair share a bin
    names: Spill  # id, name
    hashes: np.ndarray  # uint64 [entities]
    relations: list[str]
    side_types: dict[str, set[tuple[str, str]]]  # for head_type and tail_type: (relation, type)


def number(triples: Iterable[pa.RecordBatch], space: Workspace) -> Graph:
    """Number the names within each chunk, merge those lists bin by bin, renumber the chunks."""
    chunks, listed = space.spill(), space.spill(HASH_BINS)
    relations: dict[str, int] = {}
    chunk_relations: dict[int, np.ndarray] = {}
    side_types: dict[str, set[tuple[str, str]]] = {"head_type": set(), "tail_type": set()}
    encoded = space.map(lambda table: _encode(table, chunks, listed), _chunked(triples, space))
    for chunk, its_relations, its_types in encoded:
        ids = [relations.setdefault(name, len(relations)) for name in its_relations]
        chunk_relations[chunk] = np.array(ids, np.int32)
        _check_count(len(relations), MAX_RELATIONS, "relations", "check the order with --columns")
        for side, pairs in its_types.items():
            side_types[side].update(pairs)
            _check_count(len(side_types[side]), MAX_TYPES, "(relation, type) pairs", "check them")

    names, renumbering, hashes = _merge(listed, len(chunks.runs), space)
    ordered = sorted(relations)
    relation_ids = np.argsort([relations[name] for name in ordered]).astype(np.int32)
    edges = space.spill(HASH_BINS)

    def renumber(chunk: int) -> None:
        found = columns_of(renumbering.read(range(chunk, chunk + 1)))
        ids = np.empty(len(found["id"]), np.int32)
        ids[found["slot"]] = found["id"]
        rows = columns_of(chunks.run(chunk))
        rows["head"], rows["tail"] = ids[rows["head"]], ids[rows["tail"]]
        rows["relation"] = relation_ids[chunk_relations[chunk]][rows["relation"]]
        pairs = mix(rows["head"].astype(np.uint64)) + mix(rows["tail"].astype(np.uint64))
        edges.add(pa.record_batch(rows), hash_bins(mix(pairs)))

    list(space.sweep("Numbering edges", renumber, range(len(chunks.runs))))
    chunks.close()
    renumbering.close()
    return Graph(edges, names, hashes, ordered, side_types)


def _chunked(batches: Iterable[pa.RecordBatch], space: Workspace) -> Iterator[pa.Table]:
    held: list[pa.RecordBatch] = []
    size = total = 0
    for batch in batches:
        held.append(batch)
        size += batch.nbytes
        if size >= space.piece_bytes(2 * total):
            yield pa.Table.from_batches(held)
            held, size, total = [], 0, total + size
    if held:
        yield pa.Table.from_batches(held)


def _encode(
    table: pa.Table, chunks: Spill, listed: Spill
) -> tuple[int, list[str], dict[str, list[tuple[str, str]]]]:
    """Store a chunk's edges as slots in its own list of names, and the list by hash."""
    slots, names, hashes = _listed(pa.concat_arrays(table["head"].chunks + table["tail"].chunks))
    relation_slots, relations = _distinct(table["relation"])
    rows = {"head": slots[: len(table)], "relation": relation_slots, "tail": slots[len(table) :]}
    rest = {key: table[key].to_numpy() for key in ("split", "weight") if key in table.column_names}
    chunk = chunks.add(pa.record_batch(rows | rest))

    places = {
        "chunk": np.full(len(names), chunk, np.int32),
        "slot": np.arange(len(names), dtype=np.int32),
    }
    listed.add(pa.record_batch({"name": names, "hash": hashes, **places}), hash_bins(hashes))

    types = {}
    for side in {"head_type", "tail_type"} & set(table.column_names):
        pairs = table.group_by(["relation", side], use_threads=False).aggregate([])
        types[side] = list(zip(*pairs.to_pydict().values(), strict=True))
    return chunk, relations.to_pylist(), types


def _listed(names: pa.Array) -> tuple[np.ndarray, pa.Array, np.ndarray]:
    """Each name's slot in a list that is sorted by bin, that list, and its hashes.

    Sorting is faster than a hash table that outgrows the cache. Only equal neighbours are joined,
    so names whose hashes start alike may be listed twice; the merge joins those.
    """
    hashes = hash_names(names)
    low = np.uint64((1 << len(names).bit_length()) - 1)
    keys = (hashes & ~low) | np.arange(len(names), dtype=np.uint64)
    keys.sort()
    order = (keys & low).view(np.int64)
    names = names.take(order)
    first = np.concatenate([[True], mask(pc.not_equal(names[1:], names[:-1]))])
    slots = np.empty(len(names), np.int32)
    slots[order] = np.cumsum(first, dtype=np.int32) - 1
    return slots, names.filter(first), hashes[order[first]]


def _distinct(values: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """Each value's slot in the list of distinct values, and that list."""
    pieces = values.dictionary_encode().chunks  # they share one dictionary
    return np.concatenate([piece.indices.to_numpy() for piece in pieces]), pieces[-1].dictionary


def _merge(listed: Spill, chunks: int, space: Workspace) -> tuple[Spill, Spill, np.ndarray]:
    """The distinct names, the id for each slot of each chunk, and the names' hashes."""
    names, renumbering = space.spill(), space.spill(max(chunks, 1))
    all_hashes, count = [np.empty(0, np.uint64)], 0
    for distinct, hashes, ranks, chunk, slot in space.drain("Naming entities", _ranked, listed):
        _check_entities(count + len(distinct), int(hashes[-1]), space.memory)
        ids = np.arange(count, count + len(distinct), dtype=np.int32)
        names.add(pa.record_batch({"id": ids, "name": distinct}))
        renumbering.add(pa.record_batch({"slot": slot, "id": ranks + np.int32(count)}), chunk)
        all_hashes.append(hashes)
        count += len(distinct)
    return names, renumbering, np.concatenate(all_hashes)


def _ranked(
    batch: pa.RecordBatch,
) -> tuple[pa.Array, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Distinct names and hashes in order, then each row's rank among them, chunk and slot."""
    slots, names = _distinct(pa.chunked_array([batch["name"]]))
    hashes = np.empty(len(names), np.uint64)
    hashes[slots] = batch["hash"].to_numpy()
    order = np.argsort(hashes)
    if not np.diff(hashes[order]).all():  # two names with one hash stay two entities
        keys = [("hash", "ascending"), ("name", "ascending")]
        order = pc.sort_indices(pa.table({"hash": hashes, "name": names}), keys).to_numpy()
    ranks = np.empty(len(names), np.int32)
    ranks[order] = np.arange(len(names), dtype=np.int32)
    chunk, slot = batch["chunk"].to_numpy(), batch["slot"].to_numpy()
    return names.take(order), hashes[order], ranks[slots], chunk, slot


def _check_entities(count: int, last_hash: int, memory: int) -> None:
    """Hashes are uniform, so the share of their range merged so far foretells the total."""
    expected = count * 2**64 / (last_hash + 1)
    certain = int(0.98 * expected) if count > 100_000 else 0  # six standard deviations below
    _check_count(max(count, certain), MAX_ENTITIES, "entities", "train on a part of it")
    if max(count, certain) * ENTITY_BYTES > memory:
        raise UserError(
            f"the input has about {expected:,.0f} entities, too many for the import's memory; "
            f"give --memory {int(expected * ENTITY_BYTES * 1.25e-6) + 1}MB or more"
        )


def _check_count(count: int, limit: int, what: str, fix: str) -> None:
    if count > limit:
        raise UserError(f"the input has more than {limit:,} {what}, which is the limit; {fix}")
