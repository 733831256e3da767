"""Exports embeddings. Each worker writes its share of the parts, and `model.json` is last."""

import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import pyarrow as pa
import torch

from distkge.inference.names import full_names
from distkge.outputs.formats import FORMATS, ExportPart, NamedRows, vectors
from distkge.outputs.replacing import Replacement
from distkge.parallel.group import Group
from distkge.parallel.schedule import Partitioning
from distkge.store.run import RunFolder
from distkge.store.shards import write_tensors
from distkge.support.console import progress
from distkge.support.errors import UserError
from distkge.support.storage import MANIFESTS, Location, read_manifest, write_manifest
from distkge.tables.reader import cut

MANIFEST = MANIFESTS["export"]
PARAMETERS = "parameters.safetensors"
PIECE_FLOATS = 1 << 21
MOST_THREADS = 8


def export(
    run: RunFolder, folder: Location, format: str, parts: int | None, replace: bool, group: Group
) -> dict[str, Any]:
    """Collective. By default Parquet has a part for each partition, and the others have one."""
    if format not in FORMATS:
        raise UserError(f"--format takes one of: {', '.join(FORMATS)}; not {format!r}")
    if parts is not None and parts < 1:
        raise UserError(f"--partitions must be at least 1, not {parts}")
    replacement = Replacement(folder, "export", MANIFEST)

    def begin() -> str:
        stack.enter_context(replacement.drafting())
        earlier = (folder / MANIFEST).exists() and read_manifest(folder / MANIFEST, "export")
        if earlier and earlier["run"] != run.manifest["id"] and not replace:
            raise UserError(
                f"{folder} holds the export of another run; give --replace, or another --out"
            )
        return replacement.draft.path.rpartition("/")[2]

    with ExitStack() as stack:
        manifest = _write(run, folder / group.on_rank_zero(begin), format, parts, group)
        group.on_rank_zero(replacement.commit)
    return manifest


def _write(
    run: RunFolder, folder: Location, format: str, parts: int | None, group: Group
) -> dict[str, Any]:
    dataset, stop = run.dataset, threading.Event()
    parts = parts or (run.snapshot["partitions"] if format == "parquet" else 1)
    layout = Partitioning(dataset.entities, min(parts, dataset.entities), 1)
    single = layout.partitions == 1 and format != "parquet"

    def write(part: ExportPart) -> dict[str, Any]:
        FORMATS[format](part)
        return {name: (folder / name).describe() for name in part.files}

    mine = {index: layout.ids(index) for index in group.share(layout.partitions)}
    threads = min(MOST_THREADS, torch.get_num_threads())
    with (
        group.sharing_errors(),
        progress("exporting", sum(map(len, mine.values())), "entities") as advance,
    ):
        work = [
            ExportPart(
                folder,
                "entities" if single else f"entities/part-{index:05}",
                (len(ids), run.options.dim),
                _entity_pieces(run, ids, advance, stop),
                max(1, threads // len(mine)),
            )
            for index, ids in mine.items()
        ]
        work += _relation_parts(run, folder, format) if group.rank == 0 else []
        with ThreadPoolExecutor(threads) as pool:
            try:
                written = list(pool.map(write, work))
            finally:
                stop.set()
        if group.rank == 0 and (parameters := run.parameters()):
            write_tensors(folder, PARAMETERS, parameters)
            written.append({PARAMETERS: (folder / PARAMETERS).describe()})
    files = {k: v for rank in group.gather(written) for part in rank for k, v in part.items()}
    manifest = {
        "file_format": format,
        "run": run.manifest["id"],
        "epoch": run.snapshot["epoch"],
        "entities": dataset.entities,
        "relations": dataset.relations,
        "model": run.model,
        "options": run.manifest["options"],
        "files": dict(sorted(files.items())),
    }
    return group.on_rank_zero(lambda: write_manifest(folder / MANIFEST, "export", manifest))


def _entity_pieces(
    run: RunFolder, ids: range, advance: Any, stop: threading.Event
) -> Iterator[NamedRows]:
    dataset, saved, start = run.dataset, run.rows("entities"), ids.start
    for rows in dataset.entity_rows(ids, dataset.described_by):
        for span in cut(range(start, start + len(rows)), max(1, PIECE_FLOATS // saved.width)):
            if stop.is_set():
                raise CancelledError
            piece = rows.slice(span.start - start, len(span))
            yield NamedRows(piece, full_names(piece, dataset), saved.read(span).numpy())
            advance(len(span))
        start += len(rows)


def _relation_parts(run: RunFolder, folder: Location, format: str) -> list[ExportPart]:
    """Parquet has the reverse relations in a column, and the others in files of their own."""
    count, names = run.dataset.relations, run.dataset.relation_rows.select(["name"])
    width, reciprocal = run.model["relation_width"], run.options.reciprocal

    def pieces(first: int) -> Iterator[NamedRows]:
        saved, reverse = run.rows("relations"), run.rows("relations")
        for span in cut(range(count), max(1, PIECE_FLOATS // width)):
            columns: pa.Table = names.slice(span.start, len(span))
            if reciprocal and format == "parquet":
                values = reverse.read(range(count + span.start, count + span.stop)).numpy()
                columns = columns.append_column("reverse_embedding", vectors(values))
            values = saved.read(range(first + span.start, first + span.stop)).numpy()
            yield NamedRows(columns, columns["name"], values)

    stems = ["relations"] + ["relations.reverse"] * (reciprocal and format != "parquet")
    return [ExportPart(folder, x, (count, width), pieces(i * count)) for i, x in enumerate(stems)]
