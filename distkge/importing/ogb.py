"""The Open Graph Benchmark's folders for link prediction, such as ogbl-biokg and ogbl-wikikg2."""

import pickle
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as csv

from distkge.data.dataset import SPLITS, TEXT
from distkge.importing.readers.files import File, reporting
from distkge.importing.readers.rows import TYPE_MARK
from distkge.importing.readers.tables import InMemory
from distkge.support.errors import UserError, summary

Split = dict[str, Any]  # arrays of head, relation and tail; and any of their _type and _neg


@dataclass(frozen=True, eq=False)
class Candidates:
    """The entities that a split's triples are to be ranked among, in the published order."""

    names: pa.Array  # of all nodes, as the import knows them
    relations: pa.Array  # of each triple
    sides: dict[str, np.ndarray]  # head and tail [n], head_candidates and tail_candidates [n, k]


@dataclass(frozen=True, eq=False)
class OGBTable(InMemory):
    candidates: Candidates | None = None


def is_ogb(files: dict[str, File]) -> bool:
    return bool({"raw/num-node-list.csv.gz", "raw/num-node-dict.csv.gz"} & files.keys())


def ogb_parts(files: dict[str, File]) -> dict[str, OGBTable]:
    """The published splits, or else the raw edges."""
    typed = files.get("raw/num-node-dict.csv.gz")
    counts = _csv(typed, True).to_pylist()[0] if typed else {}
    counts = counts or {"": _csv(files["raw/num-node-list.csv.gz"], False)[0][0].as_py()}
    lists = [
        _names(files, f"{kind}_entidx2name" if kind else "nodeidx2entityid", int(count))
        for kind, count in counts.items()
    ]
    nodes, kinds = pa.concat_arrays(lists), pa.array(list(counts), TEXT)
    firsts = np.cumsum([0, *map(len, lists)])
    of_nodes = kinds.take(np.arange(len(kinds)).repeat(np.diff(firsts)))
    known = (
        pc.binary_join_element_wise(of_nodes, nodes, pa.scalar(TYPE_MARK, TEXT)) if typed else nodes
    )
    found = {
        x[1]: files[x[0]] for name in files if (x := re.fullmatch(r"split/\w+/(\w+)\.pt", name))
    }
    splits = {name: (found[name].name, _load(found[name])) for name in SPLITS if name in found}
    splits = splits or {"train": ("raw/edge.csv.gz", _raw(files))}
    count = 1 + max(int(split["relation"].max()) for _, split in splits.values())
    relations = _names(files, "relidx2relname" if typed else "reltype2relid", count)

    def part(name: str, split: Split) -> OGBTable:
        columns, sides = {"relation": relations.take(split["relation"])}, {}
        for side in "head", "tail":
            first = np.zeros(len(split[side]), np.int64)
            if typed:
                columns[f"{side}_type"] = pa.array(split[f"{side}_type"], TEXT)
                first = firsts[pc.index_in(columns[f"{side}_type"], kinds).to_numpy()]
            sides[side] = first + split[side]
            columns[side] = nodes.take(sides[side])
            if f"{side}_neg" in split:
                sides[f"{side}_candidates"] = (first[:, None] + split.pop(f"{side}_neg")).astype(
                    np.int32
                )
        candidates = Candidates(known, columns["relation"], sides) if len(sides) == 4 else None
        return OGBTable(pa.table(columns), name, candidates)

    try:
        return {name: part(*split) for name, split in splits.items()}
    except (KeyError, IndexError, ValueError) as error:
        raise UserError(
            f"this OGB folder does not agree with itself ({error!r}); fetch it again"
        ) from None


def _names(files: dict[str, File], mapping: str, count: int) -> pa.Array:
    """The names of the indexes, if the folder has a distinct one for each; or else their digits."""
    if file := files.get(f"mapping/{mapping}.csv.gz"):
        table = _csv(file, True)
        names = table[1].combine_chunks().take(np.argsort(table[0].cast(pa.int64()).to_numpy()))
        if len(names) == len(names.unique()) >= count and "" not in names.to_pylist():
            return names.cast(TEXT)
    return pa.array(np.arange(count)).cast(TEXT)


def _csv(file: File, has_header: bool) -> pa.Table:
    """Columns with a header stay text."""
    with reporting(file.name), file.open() as source:
        content = source.read()
    names = content.partition(b"\n")[0].decode().strip().split(",") * has_header
    reading = csv.ReadOptions(autogenerate_column_names=not has_header)
    kinds = csv.ConvertOptions(column_types=dict.fromkeys(names, TEXT))
    with reporting(file.name):
        return csv.read_csv(pa.BufferReader(content), reading, convert_options=kinds)


def _raw(files: dict[str, File]) -> Split:
    """A graph of several node types has a folder for each HEAD___RELATION___TAIL."""
    found: list[Split] = []
    for name in (name for name in files if re.fullmatch(r"raw/(.*/)?edge\.csv\.gz", name)):
        heads, tails = (x.to_numpy() for x in _csv(files[name], False).columns)
        kinds = files.get(name.replace("edge.csv", "edge_reltype.csv"))
        relations = _csv(kinds, False)[0].to_numpy() if kinds else np.zeros_like(heads)
        if len(relations) != len(heads):
            raise UserError(f"{files[name].name} and its edge_reltype differ in length")
        types = [np.full(len(heads), kind) for kind in name.split("/")[-2].split("___")]
        found.append({"head": heads, "relation": relations, "tail": tails})
        found[-1] |= {"head_type": types[0], "tail_type": types[-1]}
    if not found:
        raise UserError("this OGB folder has neither split/ nor raw/edge.csv.gz")
    return {key: np.concatenate([one[key] for one in found]) for key in found[0]}


def _load(file: File) -> Split:
    """torch's restricted loader, which may build plain arrays here, and calls nothing else."""
    import torch

    rebuild = np.empty(0).__reduce__()[0]
    allowed = [(rebuild, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")]
    allowed += [np.ndarray, np.dtype, *(type(np.dtype(kind)) for kind in "bhilqBfdU")]  # type: ignore[list-item]
    try:
        with file.place.open() as source, torch.serialization.safe_globals(allowed):  # type: ignore[arg-type]
            split = torch.load(source, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        cause = "it holds more than arrays" if "GLOBAL" in str(error) else summary(error)
        raise UserError(f"cannot read {file.name} ({cause}); fetch it again") from None
    split = {k: v.numpy() if torch.is_tensor(v) else v for k, v in split.items()}
    if "edge" in split:  # a graph with one relation
        split |= dict(zip(("head", "tail"), split["edge"].T, strict=True))
        split = {"head": split["head"], "tail": split["tail"], "relation": 0 * split["head"]}
    if not split.keys() >= {"head", "relation", "tail"}:
        raise UserError(f"{file.name} has no triples, but {', '.join(split)}")
    return split
