"""What a warm start begins from: a run, an export, or any table of names and vectors."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import safetensors.numpy
import safetensors.torch
import torch
from torch import Tensor

from distkge.data.dataset import TEXT
from distkge.inference.names import full_names
from distkge.outputs import export
from distkge.outputs.escaping import unescaped
from distkge.parallel.group import Group
from distkge.store.migration import AS_TRAINED
from distkge.store.run import MANIFEST, RunFolder, pinned
from distkge.store.shards import SavedTable, saved_parameters
from distkge.support.errors import UserError, summary
from distkge.support.storage import Location, read_manifest
from distkge.tables.reader import ResidentTable, TableReader

Named = tuple[pa.Table, np.ndarray]  # `name`, perhaps with `type` and `label`; and the vectors


@dataclass
class Earlier:
    """Tables are `entities` and `relations`. Only a run has their `.state`, and its own edges."""

    options: dict[str, Any]  # as far as they are known
    entities: pa.Table  # name and full_name, and any of type and label
    relations: pa.ChunkedArray
    tables: dict[str, TableReader]
    parameters: dict[str, Tensor] = field(default_factory=dict)
    run: RunFolder | None = None


def earlier_options(source: str) -> dict[str, Any]:
    """Those of a run or of an export; none for a bare table."""
    folder = Location.of(source)
    if not folder.exists():
        raise UserError(f"--init-from {source}: no such file or folder")
    if folder.fs.isfile(folder.path):
        return {}
    if (folder / export.MANIFEST).exists() and not (folder / MANIFEST).exists():
        return AS_TRAINED | read_manifest(folder / export.MANIFEST, "export")["options"]
    return asdict(RunFolder(folder).options)


@contextmanager
def opened(source: str, group: Group) -> Iterator[Earlier]:
    """Collective. All but a run are read into memory."""
    place, options = Location.of(source), earlier_options(source)
    if not options or not (place / MANIFEST).exists():
        with group.sharing_errors():
            found = _read(place, options)
        yield found
        return
    with pinned(source) as run:
        run.checkpoint = group.gather(run.checkpoint)[0]
        dataset, latest = run.dataset, run.checkpoint["latest"] or {"tables": {}}
        rows = pa.concat_tables(dataset.entity_rows(range(dataset.entities), dataset.described_by))
        tables: dict[str, TableReader] = {x: run.rows(x) for x in ("entities", "relations")}
        for name, table in latest["tables"].items():
            tables.setdefault(name, SavedTable(run.folder, table, Group()))
        parameters = run.parameters() | saved_parameters(run.folder, latest, "parameters.state")
        rows = rows.append_column("full_name", full_names(rows, dataset))
        yield Earlier(options, rows, dataset.relation_rows["name"], tables, parameters, run)


def _read(place: Location, options: dict[str, Any]) -> Earlier:
    try:
        return _of_export(place, options) if options else _of_tables({}, _vectors([place]))
    except (OSError, ValueError, KeyError, StopIteration, pa.ArrowException) as error:
        raise UserError(
            f"--init-from {place} cannot be read ({summary(error)}); give a run, an export, Parquet"
            " with a column of names and one of vectors, or text with a name and numbers on a line"
        ) from error


def _of_export(folder: Location, options: dict[str, Any]) -> Earlier:
    listed = read_manifest(folder / export.MANIFEST, "export")["files"]

    def vectors(stem: str, column: str = "") -> Named:
        names = (x for x in listed if x.rpartition(".")[0] == stem or x.startswith(f"{stem}/"))
        return _vectors(
            [folder / x for x in names if not x.endswith((".json", ".metadata.tsv"))], column
        )

    relations = vectors("relations")
    if options["reciprocal"]:
        is_parquet = "relations.parquet" in listed
        _, reverse = (
            vectors("relations", "reverse_embedding")
            if is_parquet
            else vectors("relations.reverse")
        )
        relations = relations[0], np.concatenate([relations[1], reverse])
    found = _of_tables(options, vectors("entities"), relations)
    if export.PARAMETERS in listed:
        found.parameters = safetensors.torch.load((folder / export.PARAMETERS).read())
    return found


def _of_tables(options: dict[str, Any], entities: Named, relations: Named | None = None) -> Earlier:
    (rows, values), names = entities, entities[0]["name"].cast(TEXT)
    if not np.isfinite(values).all():
        raise ValueError("some of its values are not finite")
    tables: dict[str, TableReader] = {"entities": ResidentTable(torch.from_numpy(values))}
    tables |= {"relations": ResidentTable(torch.from_numpy(relations[1]))} if relations else {}
    kinds = relations[0]["name"] if relations else pa.chunked_array([], TEXT)
    return Earlier(
        {**options, "dim": values.shape[1]}, rows.append_column("full_name", names), kinds, tables
    )


def _vectors(files: list[Location], column: str = "") -> Named:
    names, values = zip(*(_of_file(file, column) for file in files), strict=True)
    return pa.concat_tables(names), np.concatenate(values).astype(np.float32, copy=False)


def _of_file(file: Location, column: str) -> Named:
    stem, _, suffix = file.path.rpartition(".")

    def beside(ending: str) -> str:
        return Location(file.fs, stem + ending).read().decode("utf-8-sig")

    if suffix in ("parquet", "pq"):
        table = pq.read_table(pa.BufferReader(file.read()))
        lists = [one.name for one in table.schema if pa.types.is_nested(one.type)]
        others = [name for name in table.column_names if name not in lists]
        values = table[column or ("embedding" if "embedding" in lists else next(iter(lists)))]
        if len(pc.list_value_length(values).unique()) != 1:
            raise ValueError("its vectors differ in length")
        found = {"name": table["name" if "name" in others else next(iter(others))].cast(TEXT)}
        found |= {name: table[name].cast(TEXT) for name in ("type", "label") if name in others}
        return pa.table(found), pc.list_flatten(values).to_numpy().reshape(len(table), -1)
    if suffix in ("npy", "safetensors"):
        names, content = json.loads(beside(".names.json")), file.read()
        is_npy = suffix == "npy"
        array = (
            np.load(io.BytesIO(content)) if is_npy else safetensors.numpy.load(content)["embedding"]
        )
    elif Location(file.fs, f"{stem}.metadata.tsv").exists():
        array = np.loadtxt(io.BytesIO(file.read()), np.float32, ndmin=2)
        lines = beside(".metadata.tsv").split("\n")[:-1][-len(array) :]
        names = [unescaped(line.partition("\t")[0]) for line in lines]
    else:  # word2vec, whose first line has two counts; or GloVe; or the same with tabs or commas
        lines = file.read().decode("utf-8-sig").strip().replace("\r", "").split("\n")
        mark = max("\t ,", key=lines[-1].strip().rfind)  # the one before the last number
        lines = lines[lines[0].strip().count(mark) != lines[-1].strip().count(mark) :]
        names, _, numbers = zip(*(line.strip().partition(mark) for line in lines), strict=True)
        names, array = (
            [*map(unescaped, names)],
            np.loadtxt(numbers, np.float32, delimiter=mark, ndmin=2),
        )
    if len(names) != len(array):
        raise ValueError(f"it has {len(names):,} names for {len(array):,} vectors")
    return pa.table({"name": pa.array(map(str, names), TEXT)}), array
