"""Warm start: an earlier run's rows for the entities and relations of the same name."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import safetensors.numpy
import torch
from torch import Tensor

from distkge.data.dataset import Dataset
from distkge.inference.names import labels
from distkge.inference.ranking import as_records
from distkge.parallel.group import Group
from distkge.store.run import WARM, RunFolder
from distkge.store.shards import SavedTable
from distkge.support.console import say
from distkge.support.declare import flag
from distkge.support.errors import UserError
from distkge.tables.reader import look_up
from distkge.tables.table import STATE
from distkge.training.trainer import Source, Trainer

# What gives the rows their meaning, and what is better kept unless it is given.
FIXED = ("model", "distance", "dim", "reciprocal")
KEPT = ("dropout", "relation_prediction", "frequency_weights", "tile_size")
WITH_LOSS = ("loss", "margin", "temperature", "negative_weight", "correction", "init_scale")
WITH_OPTIMIZER = ("optimizer", "lr", "relation_lr")
WITH_NEGATIVES = ("negatives", "chunk_size", "mask", "degree_negatives", "negative_pool")
WITH_NEGATIVES += ("own_negatives", "anchor_negative")  # type: ignore[assignment]


def inherit(given: Mapping[str, Any], earlier: RunFolder) -> dict[str, Any]:
    theirs = asdict(earlier.options)
    for name in FIXED:
        if given.get(name, theirs[name]) != theirs[name]:
            raise UserError(
                f"--init-from {earlier.folder} has {flag(name)} {theirs[name]}, not {given[name]}"
            )

    def are_same(*names: str) -> bool:
        return all(given.get(name, theirs[name]) == theirs[name] for name in names)

    names = [*FIXED, *KEPT, *WITH_LOSS * are_same("loss"), *WITH_OPTIMIZER * are_same("optimizer")]
    names += WITH_NEGATIVES * are_same("loss", "negatives")
    names += ("regularizer", "regularization") * are_same("loss", "optimizer", "regularizer")
    if "lr" in given and "relation_lr" in names:
        names.remove("relation_lr")
    return {name: theirs[name] for name in names if theirs[name] is not None} | dict(given)


def match(run: RunFolder, earlier: RunFolder) -> None:
    """Store each row's id in the earlier run, and the held-out triples that it has trained on."""
    datasets = run.dataset, earlier.dataset
    sources = {
        "entities": _places(*map(_entity_labels, datasets)),
        "relations": _places(*(dataset.relation_rows["name"] for dataset in datasets)),
    }
    for name, ids in sources.items():
        kept = np.count_nonzero(ids >= 0)
        dropped = getattr(earlier.dataset, name) - kept
        say(f"warm {name}: {kept:,} kept, {len(ids) - kept:,} new, {dropped:,} dropped")
    if (sources["entities"] < 0).all():
        raise UserError(f"--init-from {earlier.folder} has no entity in common with this graph")

    held_out = np.concatenate([run.dataset.triples(split) for split in ("valid", "test")])
    columns = sources["entities"], sources["relations"], sources["entities"]
    as_earlier = np.stack([ids[held_out[:, i]] for i, ids in enumerate(columns)], 1)
    heads, records = np.unique(as_earlier[:, 0]), as_records(as_earlier)
    seen = np.isin(records, as_records(earlier.left_out))  # by a run before that one
    found = [triples[np.isin(triples[:, 0], heads)] for triples in earlier.dataset.stream("train")]
    seen |= np.isin(records, as_records(np.concatenate(found)))
    if seen.any():
        say(f"{seen.sum():,} held-out triples were trained on before, and will not be scored")
    if run.options.reciprocal:
        ids, count = sources["relations"], earlier.dataset.relations
        sources["relations"] = np.append(ids, np.where(ids < 0, -1, ids + count))
    (run.folder / WARM).write(safetensors.numpy.save({**sources, "left_out": held_out[seen]}))


def start(
    run: RunFolder, earlier: RunFolder, fresh: dict[str, Source], trainer: Trainer
) -> dict[str, Source]:
    """The earlier values; and their optimizer state, without which a first step would undo them."""
    options, latest = run.options, earlier.checkpoint["latest"]
    with_state = latest and earlier.options.optimizer == options.optimizer and not options.freeze

    def source(name: str) -> Source:
        layout, ids = trainer.tables[name].layout, run.warm[name]
        state = with_state and latest["tables"].get(f"{name}.state")
        parts: Any = earlier.rows(name), state and SavedTable(earlier.folder, state, Group())

        @lru_cache(2)  # one pass over the earlier table serves a whole partition
        def rows(partition: int, part: int) -> Tensor:
            held = layout.ids(partition)
            return look_up(parts[part], ids[held.start : held.stop].clip(min=0), Group())

        def read(span: range, part: int) -> Tensor:
            values = fresh[name](span, part)
            if part == STATE and not state:
                return values
            partition = layout.partition_of(span.start)
            first = span.start - layout.ids(partition).start
            kept = torch.from_numpy(ids[span.start : span.stop, None] >= 0)
            return torch.where(kept, rows(partition, part)[first : first + len(span)], values.cpu())

        return read

    return {name: source(name) for name in fresh}


def _entity_labels(dataset: Dataset) -> pa.ChunkedArray:
    return labels(pa.concat_tables(dataset.entity_rows(range(dataset.entities))), dataset)


def _places(names: pa.ChunkedArray, among: pa.ChunkedArray) -> np.ndarray:
    return pc.index_in(names, among.combine_chunks()).fill_null(-1).to_numpy().astype(np.int32)
