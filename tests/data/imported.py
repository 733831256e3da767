"""Imports inputs for the tests, and reads datasets back by name with pyarrow alone."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from distkge.importing.options import ImportOptions
from distkge.importing.prepare import prepare
from distkge.support.errors import UserError


class Importer:
    """Nothing is held out unless a test asks for it."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def file(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def __call__(self, source, **options):
        out = tempfile.mkdtemp(dir=self.folder, prefix=".out")
        return prepare(source, out, ImportOptions(**{"holdout": 0, **options}))

    def text(self, content, name="in.txt", **options):
        return self(self.file(name, content), **options)

    def refusal(self, content, name="in.txt", **options):
        with pytest.raises(UserError) as caught:
            self.text(content, name, **options)
        assert "\n" not in str(caught.value)
        return str(caught.value)


def table(dataset, name):
    return pq.read_table(f"{dataset.folder.path}/{name}", filesystem=dataset.folder.fs)


def rows(dataset, split="train"):
    """A split as sorted (head, relation, tail) names, with the weight if there is one."""
    if not dataset.sizes[split]:
        return []
    entities = table(dataset, "entities")["name"].to_pylist()
    relations = table(dataset, "relations.parquet")["name"].to_pylist()
    edges = zip(*table(dataset, split).to_pydict().values(), strict=True)
    return sorted((entities[h], relations[r], entities[t], *rest) for h, r, t, *rest in edges)


def tsv(triples):
    return "".join("\t".join(map(str, triple)) + "\n" for triple in triples)


def random_triples(count, entities, relations=5, seed=0):
    """Distinct triples with a few hubs, in a random order."""
    random = np.random.default_rng(seed)
    heads, kinds = random.integers(entities, size=count), random.integers(relations, size=count)
    tails = (entities * random.random(count) ** 2).astype(int)
    drawn = zip(heads.tolist(), kinds.tolist(), tails.tolist(), strict=True)
    return list(dict.fromkeys((f"e{h}", f"r{r}", f"e{t}") for h, r, t in drawn))
