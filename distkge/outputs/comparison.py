"""A table of runs: those that differ only in their seeds share a row."""

import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from distkge.store.run import RunFolder
from distkge.support.errors import UserError
from distkge.support.storage import PathLike

SCORES = (("valid", "mrr"), ("test", "mrr"), ("test", "hits@1"), ("test", "hits@10"))


def compare(folders: Sequence[PathLike]) -> pa.Table:
    """The best on validation first. A score has its mean, and its standard deviation as `_sd`."""
    if not folders:
        raise UserError("give one or more runs to compare")
    groups = defaultdict(list)
    for name in dict.fromkeys(map(str, folders)):
        results = RunFolder(name).results()
        options = {**results["options"], "graph": results["graph"]["fingerprint"][:8]}
        options |= {"regularization": "trial"} if results["trial"] else {}  # it goes by the seed
        del options["seed"]
        groups[json.dumps(options, sort_keys=True)].append((name, results))
    every = list(map(json.loads, groups))
    names = dict.fromkeys(name for options in every for name in options)
    differing = [name for name in names if len({str(one.get(name)) for one in every}) > 1]

    def row(options: dict[str, Any], runs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {"runs": " ".join(name for name, _ in runs), "seeds": len(runs)}
        for name in differing:
            is_mixed = len({isinstance(one.get(name), str) for one in every}) > 1
            found[name] = str(options.get(name)) if is_mixed else options.get(name)
        for split, key in SCORES:
            values = [results[split][key] for _, results in runs if results[split]]
            found[f"{split}_{key}"] = statistics.mean(values) if values else None
            found[f"{split}_{key}_sd"] = statistics.stdev(values) if len(values) > 1 else None
        return found | {"seconds": statistics.mean(results["seconds"] for _, results in runs)}

    rows = sorted(map(row, every, groups.values()), key=lambda one: -(one["valid_mrr"] or 0))
    return pa.Table.from_pylist(rows)
