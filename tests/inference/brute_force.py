"""Scores and ranks from a Parquet export and its model.json alone, in NumPy."""

import json

import numpy as np
import pyarrow.parquet as pq
from safetensors.numpy import load_file


class Exported:
    def __init__(self, folder):
        self.model = json.loads((folder / "model.json").read_text())["model"]
        if self.model["name"] == "tucker":
            self.core = load_file(folder / "parameters.safetensors")["core"]
        entities = pq.read_table(folder / "entities").to_pydict()
        relations = pq.read_table(folder / "relations.parquet").to_pydict()
        self.names, self.table = entities["name"], np.array(entities["embedding"])
        self.entities = dict(zip(self.names, self.table, strict=True))
        self.relations, self.reverse = (
            dict(zip(relations["name"], np.array(relations.get(column, [])), strict=False))
            for column in ("embedding", "reverse_embedding")
        )

    def formula(self, h, r, t):
        name, d = self.model["name"], h.shape[-1]
        if self.model["complex"]:
            h, t = (x[..., : d // 2] + 1j * x[..., d // 2 :] for x in (h, t))
        if name == "distmult":
            return (h * r * t).sum(-1)
        if name == "complex":
            return (h * (r[: d // 2] + 1j * r[d // 2 :]) * t.conj()).sum(-1).real
        if name == "rescal":
            return (h @ r.reshape(d, d) * t).sum(-1)
        if name == "tucker":
            return (h @ np.tensordot(r, self.core, 1) * t).sum(-1)
        if name == "rotate":
            difference = h * np.exp(1j * r) - t
        elif name == "transd":
            h, t = (
                e + (e * p).sum(-1, keepdims=True) * r[d // 2 :]
                for e, p in (np.split(x, 2, -1) for x in (h, t))
            )
            difference = h + r[: d // 2] - t
        else:
            u, matrix = r[d:] / (np.linalg.norm(r[d:]) or 1), np.eye(d)
            if name != "transe":
                matrix = (
                    matrix - np.outer(u, u)
                    if name == "transh"
                    else matrix + r[d:].reshape(d, d) / d
                )
            difference = (h - t) @ matrix.T + r[:d]
        order = 2 if self.model["comparator"] == "l2" else 1
        return self.model["margin"] - np.linalg.norm(difference, order, -1)

    def tails(self, head, relation):
        return self.formula(self.entities[head], self.relations[relation], self.table)

    def heads(self, relation, tail):
        if self.reverse:
            return self.formula(self.entities[tail], self.reverse[relation], self.table)
        return self.formula(self.table, self.relations[relation], self.entities[tail])


def ranks(scorer, triples, known, allowed=lambda name, side, relation: True):
    """[2, n]: tails, then heads."""
    found = np.empty((2, len(triples)))
    for i, (h, r, t) in enumerate(triples):
        for side, (scores, target) in enumerate([(scorer.tails(h, r), t), (scorer.heads(r, t), h)]):
            own = scores[scorer.names.index(target)]
            rivals = np.array([
                score
                for name, score in zip(scorer.names, scores, strict=True)
                if ((name, r, t) if side else (h, r, name)) not in known and allowed(name, side, r)
            ])  # fmt: skip
            found[side, i] = 1 + (rivals > own).sum() + (rivals == own).sum() / 2
    return found


def named(dataset, split):
    names = [
        n for rows in dataset.entity_rows(range(dataset.entities)) for n in rows["name"].to_pylist()
    ]
    relations = dataset.relation_rows["name"].to_pylist()
    return [(names[h], relations[r], names[t]) for h, r, t in dataset.triples(split)]


def all_named(dataset):
    return {triple for split in dataset.sizes for triple in named(dataset, split)}
