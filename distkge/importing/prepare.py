"""Imports users' triples as a dataset. docs/data.md is the manual."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from distkge.data.dataset import SPLITS, Dataset, find_dataset
from distkge.data.destination import make_once
from distkge.data.writer import DatasetWriter
from distkge.importing.fingerprint import fingerprint_of, fingerprinting
from distkge.importing.options import ImportOptions
from distkge.importing.pipeline.naming import number
from distkge.importing.pipeline.output import Output
from distkge.importing.pipeline.spill import Workspace
from distkge.importing.pipeline.splitting import Splitter
from distkge.importing.readers import read
from distkge.importing.readers.rows import is_weighted
from distkge.importing.sources import Parts, find_parts
from distkge.importing.tally import Tally
from distkge.support.console import progress, say
from distkge.support.declare import parse_size
from distkge.support.errors import UserError
from distkge.support.machine import free_memory
from distkge.support.storage import Location, PathLike


def prepare(source: Any, out: PathLike | Location, options: ImportOptions | None = None) -> Dataset:
    """Import a path, glob, folder, URL, benchmark name, table, frame or list of triples."""
    options, folder = options or ImportOptions(), Location.of(out)
    memory = free_memory() // 2
    if options.memory is not None:
        memory = parse_size(options.memory)
    with find_parts(source, options) as parts:
        to_fill = _splits_to_fill(parts, options)

        def make() -> Dataset:
            with (
                fingerprinting(parts, options) as fingerprint,
                Workspace(memory, folder.path if folder.is_local else None) as space,
            ):
                return _import(parts, to_fill, options, space, folder, fingerprint)

        return make_once(folder, lambda: fingerprint_of(parts, options), make)


def open_or_prepare(source: Any, out: PathLike | Location, options: ImportOptions) -> Dataset:
    """The dataset that `source` is, or else one made from it in `out`."""
    return prepared(source, options) or prepare(source, out, options)


def prepared(source: Any, options: ImportOptions) -> Dataset | None:
    """The dataset that `source` is, to which no import option can apply; None for raw input."""
    dataset = find_dataset(source)
    if dataset and options.chosen():
        raise UserError(f"{dataset.folder} is prepared already, so import options do not apply")
    return dataset


def input_fingerprint(source: Any, options: ImportOptions | None = None) -> str:
    """A checksum of the input's content, and of the options that affect the dataset."""
    options = options or ImportOptions()
    with find_parts(source, options) as parts:
        return fingerprint_of(parts, options)


def _splits_to_fill(parts: Parts, options: ImportOptions) -> list[str]:
    missing = [split for split in SPLITS if split not in parts]
    if options.holdout and not missing:
        raise UserError("--holdout does not apply: the input has its own valid and test triples")
    return missing if options.holdout or len(missing) == 2 else []


def _import(
    parts: Parts,
    to_fill: list[str],
    options: ImportOptions,
    space: Workspace,
    folder: Location,
    fingerprint: Callable[[], str],
) -> Dataset:
    tally = Tally()
    graph = number(_triples(parts, options, tally), space)
    splits = Splitter(graph, options, to_fill).run(space, tally)
    output = Output(graph, splits, space)
    writer = DatasetWriter(folder, output.entity_count, is_weighted(options))
    for split, cells in output.cells():
        writer.edges(split, cells)
    writer.entities(output.entities())
    dataset = writer.finish(
        output.relations(),
        input=fingerprint(),
        types=output.types,
        qualified=options.type_columns is not None,
        target_relations=output.target_relations(),
        options=options.chosen(),
        counts=tally.counts(int(splits.sizes.sum())),
    )
    tally.report(dataset.sizes, graph.relations)
    say(f"Prepared {folder}: " + ", ".join(f"{n:,} {key}" for key, n in dataset.info().items()))
    return dataset


def _triples(parts: Parts, options: ImportOptions, tally: Tally) -> Iterator[pa.RecordBatch]:
    with progress("Reading", None, "triples") as advance:
        for index, split in enumerate(SPLITS):
            found = 0
            for part in parts.get(split, []):
                for batch in read(part, options, tally):
                    found += len(batch)
                    advance(len(batch))
                    yield batch.append_column("split", pa.array(np.full(len(batch), index, "i1")))
            if split in parts and not found:
                first, more = parts[split][0].name, len(parts[split]) - 1
                where = f"{first} and {more} more files have" if more else f"{first} has"
                cause = tally.equation(0) if tally.read and not index else "it is empty"
                raise UserError(f"{where} no edges for the {split} split: {cause}")
