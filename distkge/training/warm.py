"""Warm start: earlier rows for the entities and relations of the same name."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import safetensors.numpy
import torch
from torch import Tensor

from distkge.data.dataset import NO_EDGES, QUALIFIER, Dataset, qualified
from distkge.inference.names import full_names
from distkge.inference.ranking import as_records
from distkge.parallel.group import Group
from distkge.store.run import WARM, RunFolder
from distkge.support.console import say
from distkge.support.declare import flag
from distkge.support.errors import UserError
from distkge.tables.parameters import STATE_KEY
from distkge.tables.reader import look_up
from distkge.tables.table import STATE
from distkge.training.earlier import Earlier
from distkge.training.trainer import Source, Trainer

TYPICAL_GRADIENTS = 0.25  # the root of a trained row's Adagrad state, times the batch size
# What gives the rows their meaning, and what is better kept unless it is given.
FIXED = ("model", "distance", "dim", "reciprocal")
KEPT = ("dropout", "relation_prediction", "frequency_weights", "tile_size")
WITH_LOSS = ("loss", "margin", "temperature", "negative_weight", "correction", "init_scale")
WITH_OPTIMIZER = ("optimizer", "lr", "relation_lr")
WITH_NEGATIVES = (
    "negatives",
    "chunk_size",
    "mask",
    "degree_negatives",
    "negative_pool",
    "own_negatives",
    "anchor_negative",
)


def inherit(given: Mapping[str, Any], earlier: Earlier) -> dict[str, Any]:
    theirs = earlier.options
    for name in filter(theirs.__contains__, FIXED):
        if given.get(name, theirs[name]) != theirs[name]:
            raise UserError(
                f"--init-from {given['init_from']} has {flag(name)} {theirs[name]},"
                f" not {given[name]}"
            )
    if "model" not in theirs:
        return theirs | dict(given)

    def are_same(*names: str) -> bool:
        return all(given.get(name, theirs[name]) == theirs[name] for name in names)

    names = [*FIXED, *KEPT, *WITH_LOSS * are_same("loss"), *WITH_OPTIMIZER * are_same("optimizer")]
    names += WITH_NEGATIVES * are_same("loss", "negatives")
    names += ("regularizer", "regularization") * are_same("loss", "optimizer", "regularizer")
    if "lr" in given and "relation_lr" in names:
        names.remove("relation_lr")
    return {name: theirs[name] for name in names if theirs.get(name) is not None} | dict(given)


def lacking(dataset: Dataset, earlier: Earlier) -> pa.Table:
    """The earlier entities that a dataset does not have."""
    is_kept = np.zeros(len(earlier.entities) + 1, bool)
    is_kept[_entity_places(dataset, earlier)] = True
    rows = earlier.entities.filter(~is_kept[:-1])
    if dataset.manifest["qualified"] and "type" not in rows.column_names:
        parts = pc.extract_regex(rows["full_name"], f"(?s)(?P<type>.*?){QUALIFIER}(?P<name>.*)")
        return pa.Table.from_struct_array(parts.drop_null())
    return rows


def match(run: RunFolder, earlier: Earlier) -> None:
    """Store each row's earlier id, and the held-out triples that an earlier run has trained on."""
    dataset = run.dataset
    sources = {
        "entities": _entity_places(dataset, earlier),
        "relations": _places(dataset.relation_rows["name"], earlier.relations),
    }
    for name, ids in sources.items():
        kept = np.count_nonzero(ids >= 0)
        dropped = len(getattr(earlier, name)) - kept
        say(f"warm {name}: {kept:,} kept, {len(ids) - kept:,} new, {dropped:,} dropped")
    if not (sources["entities"][dataset.degrees() > 0] >= 0).any():
        raise UserError(
            f"--init-from {run.options.init_from} has no entity in common with this graph"
        )

    left_out = NO_EDGES
    if earlier.run:
        left_out = _trained_on(dataset, earlier.run, sources)
    elif dataset.sizes["valid"] or dataset.sizes["test"]:
        say("if these vectors were trained on held-out triples, the scores will be too high")
    if len(left_out):
        say(f"{len(left_out):,} held-out triples were trained on before, and will not be scored")
    if run.options.reciprocal:
        ids, count = sources["relations"], len(earlier.relations)
        sources["relations"] = np.append(ids, np.where(ids < 0, -1, ids + count))
    (run.folder / WARM).write(safetensors.numpy.save({**sources, "left_out": left_out}))


def frozen(run: RunFolder) -> dict[str, np.ndarray]:
    """By table, the ids whose rows must not change."""
    if run.options.freeze:
        return {name: run.warm[name] >= 0 for name in ("entities", "relations")}
    if run.options.keep_entities:  # as negatives alone, they would only be pushed away
        return {"entities": (run.warm["entities"] >= 0) & (run.dataset.degrees() == 0)}
    return {}


def start(run: RunFolder, earlier: Earlier, fresh: dict[str, Source], trainer: Trainer) -> None:
    """Load the earlier values; and optimizer state, without which a first step would undo them."""
    options, still = run.options, frozen(run)
    with_state = earlier.options.get("optimizer") == options.optimizer and not options.freeze
    typical = (TYPICAL_GRADIENTS / options.batch_size) ** 2

    def source(name: str) -> Source:
        table, ids = trainer.tables[name], run.warm[name]
        layout, state = table.layout, with_state and earlier.tables.get(f"{name}.state")
        parts: Any = earlier.tables[name], state
        guess = typical * ("adagrad" in table.spec.optimizer)

        @lru_cache(2)  # one pass over the earlier table serves a whole partition
        def rows(partition: int, part: int) -> Tensor:
            held = layout.ids(partition)
            return look_up(parts[part], ids[held.start : held.stop].clip(min=0), Group())

        def read(span: range, part: int) -> Tensor:
            values, kept = fresh[name](span, part).cpu(), ids[span.start : span.stop] >= 0
            if part == STATE and name in still:
                kept &= ~still[name][span.start : span.stop]
            partition = layout.partition_of(span.start)
            first = span.start - layout.ids(partition).start
            theirs = rows(partition, part)[first : first + len(span)] if parts[part] else guess
            if part == STATE and isinstance(theirs, Tensor):  # a row that was held still has none
                theirs = torch.where(theirs.any(1, keepdim=True), theirs, guess)
            return torch.where(torch.from_numpy(kept[:, None]), theirs, values)

        return read

    trainer.load({name: source(name) if name in earlier.tables else fresh[name] for name in fresh})
    if "model" in earlier.options:
        saved = earlier.parameters.items()
        guess = {STATE_KEY: torch.tensor(typical * ("adagrad" in options.optimizer))}
        trainer.parameters.load(guess | {k: v for k, v in saved if with_state or k != STATE_KEY})


def _trained_on(dataset: Dataset, earlier: RunFolder, sources: dict[str, np.ndarray]) -> np.ndarray:
    held_out = np.concatenate([dataset.triples(split) for split in ("valid", "test")])
    columns = sources["entities"], sources["relations"], sources["entities"]
    as_earlier = np.stack([ids[held_out[:, i]] for i, ids in enumerate(columns)], 1)
    heads, records = np.unique(as_earlier[:, 0]), as_records(as_earlier)
    seen = np.isin(records, as_records(earlier.left_out))  # by a run before that one
    found = [triples[np.isin(triples[:, 0], heads)] for triples in earlier.dataset.stream("train")]
    return held_out[seen | np.isin(records, as_records(np.concatenate(found)))]


def _entity_places(dataset: Dataset, earlier: Earlier) -> np.ndarray:
    names = full_names(pa.concat_tables(dataset.entity_rows(range(dataset.entities))), dataset)
    rows = earlier.entities
    are_apart = dataset.manifest["qualified"] and "type" in rows.column_names  # as in Parquet
    return _places(names, qualified(rows["type"], rows["name"]) if are_apart else rows["full_name"])


def _places(names: pa.ChunkedArray, among: pa.ChunkedArray) -> np.ndarray:
    return pc.index_in(names, among.combine_chunks()).fill_null(-1).to_numpy().astype(np.int32)
