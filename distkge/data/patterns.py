"""Finds a graph's relation patterns. docs/patterns.md defines support and confidence."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from distkge import catalog
from distkge.data.dataset import Dataset
from distkge.data.patterns_scan import Links, Paths, Sample, Scanner, pair_keys, split_keys

MODELS = {
    kind: [k for k, lacks in catalog.MODELS.items() if kind not in lacks]
    for kind in catalog.PATTERNS
}
_RULES = {
    "symmetry": "{0}",
    "antisymmetry": "{0}",
    "inversion": "{0} <-> {1}",
    "composition": "{0} + {1} -> {2}",
}
# Most relations lack most mirrors by chance, so antisymmetry has a higher bar.
_ANTISYMMETRY = 0.95

# A pattern's name, relation ids, support and confidence.
_Finding = tuple[str, tuple[int, ...], float, float]


@dataclass(frozen=True)
class PatternReport:
    patterns: list[dict[str, Any]]  # pattern, relations, support, confidence, models
    given_away: float | None  # a share of the test split; None if there is no such split
    sampled: bool  # whether the figures are estimates

    def text(self, top: int = 8) -> str:
        """For the terminal: the best-supported patterns of each kind."""
        lines = []
        for kind, models in MODELS.items():
            found = [entry for entry in self.patterns if entry["pattern"] == kind]
            if not found:
                lines += [f"{kind.capitalize()}: none found", ""]
                continue
            lines.append(f"{kind.capitalize()}: {len(found):,}, expressed by {', '.join(models)}")
            lines.append(f"{'support':>12}  confidence")
            for entry in found[:top]:
                names = (name if name.isprintable() else repr(name) for name in entry["relations"])
                rule = _RULES[kind].format(*names)
                lines.append(f"{entry['support']:>12,}  {entry['confidence']:>10.1%}  {rule}")
            if len(found) > top:
                lines.append(f"{'':26}and {len(found) - top:,} more, which --json lists")
            lines.append("")
        if self.given_away is not None:
            share = f"{self.given_away:.1%}"
            lines.append(f"A mirror or an inverse in train gives away {share} of the test split.")
        if self.sampled:
            lines.append("These figures are estimated from a sample.")
        return "\n".join(lines).rstrip()


def find_patterns(
    dataset: Dataset,
    *,
    min_support: int = 10,
    min_confidence: float = 0.7,
    limit: int = 1_000_000,
    blocks: int = 32,
    seed: int = 0,
) -> PatternReport:
    """The patterns of the training split. Beyond `limit` edges, they come from a sample.

    Compositions come from up to so many `blocks` of twice as many paths.
    """
    scanner = Scanner(dataset, limit, seed)
    train, test = scanner.edges("train"), scanner.edges("test")
    mirrors = scanner.links(np.concatenate([_reversed(train), _reversed(test)]))
    findings = [
        *_mirror_patterns(train, mirrors, min_support, min_confidence),
        *_compositions(scanner.paths(train, blocks), min_support, min_confidence),
    ]
    names = dataset.relation_rows["name"].to_pylist()
    patterns: list[dict[str, Any]] = [
        {
            "pattern": kind,
            "relations": (sorted if kind == "inversion" else list)([names[id_] for id_ in ids]),
            "support": round(support),
            "confidence": min(float(confidence), 1.0),
            "models": list(MODELS[kind]),
        }
        for kind, ids, support, confidence in findings
    ]
    kinds = list(MODELS)
    patterns.sort(key=lambda p: (kinds.index(p["pattern"]), -p["support"], p["relations"]))
    tested = dataset.sizes["test"]
    given_away = min(_given_away(test, mirrors, findings) / tested, 1.0) if tested else None
    return PatternReport(patterns, given_away, scanner.sampled)


def _reversed(edges: Sample) -> np.ndarray:
    return pair_keys(edges.triples[:, 2], edges.triples[:, 0])


def _mirror_patterns(
    edges: Sample, mirrors: Links, min_support: int, min_confidence: float
) -> Iterator[_Finding]:
    """Symmetry, antisymmetry and inversion: all ask what links an edge's tail to its head."""
    relations = edges.triples[:, 1]
    seen, sizes = np.bincount(relations), np.bincount(relations, edges.weights)
    rows, backs = mirrors.join(_reversed(edges))
    unmirrored = seen - np.bincount(backs[backs == relations[rows]], minlength=len(seen))
    for one in np.flatnonzero((unmirrored >= min_support) & (unmirrored >= _ANTISYMMETRY * seen)):
        confidence = unmirrored[one] / seen[one]
        yield "antisymmetry", (int(one),), confidence * sizes[one], confidence

    # A relation's sampled edges have equal weights, so plain counts give the confidence.
    keys, hits = np.unique(pair_keys(relations[rows], backs), return_counts=True)
    ones, others = split_keys(keys)
    confidences = hits / seen[ones]
    strong = (hits >= min_support) & (confidences >= min_confidence)
    shares = {
        (one, other): confidence
        for one, other, confidence in zip(
            ones[strong], others[strong], confidences[strong], strict=True
        )
    }
    for (one, other), confidence in shares.items():
        if one == other:
            yield "symmetry", (one,), confidence * sizes[one], confidence
        elif (other, one) in shares and (sizes[one], one) > (sizes[other], other):
            # The larger relation is the weaker direction of the two.
            yield "inversion", (one, other), confidence * sizes[one], confidence


def _compositions(
    blocks: Iterator[Paths], min_support: int, min_confidence: float
) -> Iterator[_Finding]:
    """Compare the paths of each body (first and second relation) with those that an edge closes."""
    bodies, rules = _Totals("body"), _Totals("body", "third")
    for paths in blocks:
        bodies.add(body=paths.bodies, paths=paths.weights, squares=paths.weights**2)
        rows = paths.closed
        rules.add(body=paths.bodies[rows], third=paths.thirds, closed=paths.weights[rows])
    table = rules.table.join(bodies.table, "body", join_type="inner")
    body, third, closed, total, squares = (
        table[name].to_numpy() for name in ("body", "third", "closed", "paths", "squares")
    )
    # A few heavy paths prove little, so count the evidence by the effective sample size.
    evidence = closed * total / squares
    first, second = split_keys(body)
    for row in np.flatnonzero((evidence >= min_support) & (closed / total >= min_confidence)):
        relations = first[row], second[row], third[row]
        yield "composition", relations, closed[row], closed[row] / total[row]


class _Totals:
    """Running sums of some columns, grouped by the others."""

    table: pa.Table = None

    def __init__(self, *keys: str) -> None:
        self._keys = list(keys)

    def add(self, **columns: np.ndarray) -> None:
        table = pa.table(columns)
        if self.table is not None:
            table = pa.concat_tables([self.table, table])
        values = [name for name in columns if name not in self._keys]
        # One thread, so that the sums come out the same every time.
        groups = table.group_by(self._keys, use_threads=False)
        sums = groups.aggregate([(name, "sum") for name in values])
        self.table = sums.rename_columns({f"{name}_sum": name for name in values})


def _given_away(test: Sample, mirrors: Links, findings: list[_Finding]) -> float:
    """The test triples that follow from a training triple by a symmetry or an inversion."""
    pairs = [(ids[0], ids[-1]) for kind, ids, *_ in findings if kind in ("symmetry", "inversion")]
    ones, others = np.array(pairs, np.int64).reshape(-1, 2).T
    rules = np.concatenate([pair_keys(ones, others), pair_keys(others, ones)])
    rows, backs = mirrors.join(_reversed(test))
    implied = np.isin(pair_keys(test.triples[rows, 1], backs), rules)
    return float(test.weights[np.unique(rows[implied])].sum())
