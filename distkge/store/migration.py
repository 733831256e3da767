"""Reads the manifests of format 1 as those of the present format. The files stay as they are."""

import os
from typing import Any

from distkge.data.dataset import Dataset
from distkge.options import ADJUSTABLE, TrainOptions
from distkge.support.storage import Location

AS_TRAINED = {"weight_unit": 1.0, "own_negatives": 0.0, "anchor_negative": False, "wire": "float32"}


def run_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    return {**manifest, "options": {**AS_TRAINED, **manifest["options"]}}


def checkpoint(manifest: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    if manifest["format"] > 1 or not manifest["latest"]:
        return manifest
    latest = {key: value for key, value in manifest["latest"].items() if key != "best"}
    progress = latest["progress"]
    stalled = options["eval_every"] and 0 < options["patience"] <= progress["stale"]
    end = progress["epoch"] if progress["finished"] and stalled else options["epochs"]
    goal = {name: options[name] for name in ADJUSTABLE}
    return {
        **manifest,
        "latest": {**latest, "progress": {**progress, "goal": goal, "decay": [0, 1.0, end]}},
    }


def was_trained_on(dataset: Dataset, saved: dict, options: TrainOptions, run: Location) -> bool:
    """Format 1 names no dataset, and hard-linked it to a source that may have been overwritten.

    That shows in the counts, or in a linked file that is newer than the run's manifest.
    """
    tables = (saved["best"] or saved["latest"])["tables"]
    counts = [tables[name]["shards"][-1]["stop"] for name in ("entities", "relations")]
    expected = [dataset.entities, (1 + options.reciprocal) * dataset.relations]
    for line in saved["latest"]["progress"]["metrics"][:1] if saved["latest"] else ():
        counts.append(round(line["edges_per_second"] * line["seconds"]))
        expected.append(dataset.sizes["train"])
    if counts != expected or not run.is_local:
        return counts == expected
    files = (dataset.folder / name for name in dataset.manifest["files"])
    linked = (os.stat(file.path) for file in files if file.exists())
    written = os.stat((run / "run.json").path).st_mtime_ns
    return not any(facts.st_nlink > 1 and facts.st_mtime_ns > written for facts in linked)
