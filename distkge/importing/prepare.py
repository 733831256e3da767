"""Imports users' triples as a dataset. docs/data.md is the manual."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distkge.data.dataset import FALSE_TRIPLES, SPLITS, TEXT, Dataset, find_dataset
from distkge.data.destination import make_once
from distkge.data.writer import DatasetWriter
from distkge.importing.fingerprint import fingerprint_of, fingerprinting
from distkge.importing.nodes import Nodes
from distkge.importing.ogb import Candidates
from distkge.importing.options import ImportOptions
from distkge.importing.pipeline.naming import number
from distkge.importing.pipeline.output import Output
from distkge.importing.pipeline.plausibility import check_reading
from distkge.importing.pipeline.spill import Workspace
from distkge.importing.pipeline.splitting import Splitter
from distkge.importing.readers.rows import TRIPLE
from distkge.importing.sources import NODES, Parts, find_parts
from distkge.importing.stream import Stream
from distkge.importing.tally import Tally
from distkge.support.console import say
from distkge.support.declare import parse_size
from distkge.support.errors import UserError
from distkge.support.machine import free_memory
from distkge.support.storage import Location, PathLike

CANDIDATE_ROWS = 4096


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
    tally, tables = Tally(), parts.get(NODES)
    stream = Stream(parts, options, tally, Nodes(tables, options) if tables else None)  # type: ignore[arg-type]
    graph = number(stream.batches(), space)
    if tally.first:
        is_typed = bool(options.entity_types) or stream.is_qualified
        check_reading(graph, tally.first, tally.is_assumed, is_typed)
    splits = Splitter(graph, options, to_fill).run(space, tally)
    output = Output(graph, splits, space)
    writer = DatasetWriter(folder, output.entity_count, stream.is_weighted)
    for split, cells in output.cells():
        writer.edges(split, cells)
    for split, candidates in stream.candidates.items():
        writer.table(f"candidates/{split}.parquet", _in_ids(candidates, output))
    if stream.false:
        writer.table(FALSE_TRIPLES, iter(map(pa.table, stream.false)))
    writer.entities(output.entities(stream.nodes, stream.is_qualified))
    dataset = writer.finish(
        output.relations(),
        input=fingerprint(),
        types=output.types,
        qualified=stream.is_qualified,
        target_relations=output.relations_among(splits.targets),
        undirected=output.relations_among(splits.undirected),
        options=options.chosen(),
        counts=tally.counts(int(splits.sizes.sum()) - tally.mirrors),
    )
    tally.report(dataset.sizes, graph.relations)
    if "Undirected" in graph.relations and not options.undirected:  # as Gephi marks its edges
        say("A relation is named Undirected; to learn it both ways, give --undirected Undirected")
    say(f"Prepared {folder}: " + ", ".join(f"{n:,} {key}" for key, n in dataset.info().items()))
    return dataset


def _in_ids(candidates: Candidates, output: Output) -> Iterator[pa.Table]:
    """Triples with their given candidates, less any that name what the import dropped."""
    ids = output.ids_of(candidates.names)
    relations = pc.index_in(
        candidates.relations, output.relations()["name"].combine_chunks().cast(TEXT)
    )
    for start in range(0, len(relations), CANDIDATE_ROWS):
        found = {k: ids[v[start : start + CANDIDATE_ROWS]] for k, v in candidates.sides.items()}
        found["relation"] = relations[start : start + CANDIDATE_ROWS].fill_null(-1).to_numpy()
        kept = np.min([found[role] for role in TRIPLE], 0) >= 0
        yield pa.table(
            {
                name: x[kept]
                if x.ndim == 1
                else pa.FixedSizeListArray.from_arrays(x[kept].ravel(), x.shape[1])
                for name, x in found.items()
            }
        )
