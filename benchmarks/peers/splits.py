"""The input that all the peers' scripts take."""

import argparse
from dataclasses import dataclass
from pathlib import Path

import fsspec
import numpy as np


@dataclass(frozen=True)
class Graph:
    splits: dict[str, np.ndarray]  # int64 [n, 3]: head, relation, tail
    entities: int
    relations: int


def workload_parser(
    description: str, *, dim: int, batch_size: int, negatives: int
) -> argparse.ArgumentParser:
    """The common flags, which mean what they mean to distkge."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="a folder of train, valid and test .tsv(.gz)")
    parser.add_argument("--dim", type=int, default=dim, help="floats in an entity row")
    parser.add_argument("--batch-size", type=int, default=batch_size)
    parser.add_argument("--negatives", type=int, default=negatives, help="for each of two sides")
    parser.add_argument("--threads", type=int, default=2, help="cores to use")
    return parser


def read_graph(folder: Path) -> Graph:
    entities: dict[str, int] = {}
    relations: dict[str, int] = {}
    splits = {}
    for split in ("train", "valid", "test"):
        files = sorted(folder.glob(f"{split}.tsv*"))
        if not files:
            raise SystemExit(f"{folder} has no {split}.tsv or {split}.tsv.gz")
        ids = []
        with fsspec.open(files[0], "rt", compression="infer", encoding="utf-8") as lines:
            for line in lines:
                names = line.rstrip("\n").split("\t")
                for name, table in zip(names, (entities, relations, entities), strict=True):
                    ids.append(table.setdefault(name, len(table)))
        splits[split] = np.array(ids, np.int64).reshape(-1, 3)
    return Graph(splits, len(entities), len(relations))
