"""A run folder, opened for reading. Opening one executes no code from it."""

import json
from functools import cached_property
from typing import Any

from distkge.data.dataset import Dataset
from distkge.errors import UserError
from distkge.options import TrainOptions
from distkge.storage import Location, PathLike, read_manifest

MANIFEST = "run.json"
CHECKPOINT = "checkpoint.json"
METRICS = "metrics.jsonl"
DATASET = "dataset"


class RunFolder:
    def __init__(self, folder: PathLike | Location) -> None:
        self.folder = Location.of(folder)
        self.manifest = read_manifest(self.folder / MANIFEST, "run")
        self.options = TrainOptions(**self.manifest["options"])
        # name, formula, comparator, complex, margin, relation_width and relation_layout
        self.model: dict[str, Any] = self.manifest["model"]

    @cached_property
    def dataset(self) -> Dataset:
        return Dataset(self.folder / DATASET)

    @cached_property
    def checkpoint(self) -> dict[str, Any]:
        """`latest` and `best`, each a snapshot or None.

        A snapshot has `tables` (name: width and shards) and `epoch`. The latest has `progress` too.
        """
        file = self.folder / CHECKPOINT
        empty = {"latest": None, "best": None}
        return read_manifest(file, "checkpoint") if file.exists() else empty

    @property
    def snapshot(self) -> dict[str, Any]:
        """The model to use: the best on validation, or else the latest.

        With reciprocal relations, row R + r of the `relations` table is the reverse of r.
        """
        snapshot = self.checkpoint["best"] or self.checkpoint["latest"]
        if not snapshot:
            raise UserError(f"{self.folder} has no saved model yet; run its train command again")
        return snapshot

    def metrics(self) -> list[dict[str, Any]]:
        file = self.folder / METRICS
        return [json.loads(line) for line in file.read().splitlines()] if file.exists() else []

    def info(self) -> dict[str, Any]:
        latest = self.checkpoint["latest"]
        return {
            **self.dataset.info(),
            "model": self.options.model,
            "epochs_done": len(self.metrics()),
            "finished": bool(latest and latest["progress"]["finished"]),
            "options": self.manifest["options"],
        }
