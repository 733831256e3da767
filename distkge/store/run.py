"""A run folder, opened for reading. Opening one executes no code from it."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy

from distkge.data.dataset import NO_EDGES, Dataset
from distkge.options import TrainOptions
from distkge.store import migration
from distkge.support.errors import UserError
from distkge.support.storage import MANIFESTS, Location, PathLike, read_manifest

if TYPE_CHECKING:
    from torch import Tensor

    from distkge.parallel.group import Group
    from distkge.store.shards import SavedTable

MANIFEST = MANIFESTS["run"]
CHECKPOINT = "checkpoint.json"
METRICS = "metrics.jsonl"
RESULTS = "results.json"
DATASET = "dataset"
SNAPSHOTS = "snapshots"
WARM = "warm.safetensors"


class RunFolder:
    def __init__(self, folder: PathLike | Location) -> None:
        self.folder = Location.of(folder)
        self.manifest = migration.run_manifest(read_manifest(self.folder / MANIFEST, "run"))
        self.options = TrainOptions(**self.manifest["options"])
        # name, formula, comparator, complex, margin, relation_width and relation_layout
        self.model: dict[str, Any] = self.manifest["model"]

    @cached_property
    def dataset(self) -> Dataset:
        """It is refused unless it is the one that the snapshots were trained on."""
        dataset, saved = Dataset(self.folder / DATASET), self.checkpoint
        is_right = saved.get("dataset", dataset.fingerprint) == dataset.fingerprint
        if saved.get("format") == 1:
            is_right = migration.was_trained_on(dataset, saved, self.options, self.folder)
        if not is_right:
            raise UserError(
                f"{dataset.folder} has been overwritten since the run was trained; put a copy of"
                " the original dataset in its place"
            )
        return dataset

    @cached_property
    def checkpoint(self) -> dict[str, Any]:
        """`latest` and `best`, each a snapshot or None.

        A snapshot has `tables` (name: width and shards) and `epoch`. The latest has `progress` too.
        """
        file = self.folder / CHECKPOINT
        if not file.exists():
            return {"latest": None, "best": None}
        return migration.checkpoint(read_manifest(file, "checkpoint"), self.manifest["options"])

    @property
    def snapshot(self) -> dict[str, Any]:
        """The model to use: the best on validation, or else the latest.

        With reciprocal relations, row R + r of the `relations` table is the reverse of r.
        """
        snapshot = self.checkpoint["best"] or self.checkpoint["latest"]
        if not snapshot:
            raise UserError(f"{self.folder} has no saved model yet; run its train command again")
        return snapshot

    def rows(self, table: str, group: "Group | None" = None) -> "SavedTable":
        """The model's `entities` or `relations`."""
        from distkge.parallel.group import Group  # `info` should not wait for torch
        from distkge.store.shards import SavedTable

        return SavedTable(self.folder, self.snapshot["tables"][table], group or Group())

    def parameters(self) -> "dict[str, Tensor]":
        """The model's own, and its buffers."""
        from distkge.store.shards import saved_parameters

        return saved_parameters(self.folder, self.snapshot, "parameters")

    def results(self) -> dict[str, Any]:
        if not (self.folder / RESULTS).exists():
            raise UserError(f"{self.folder} has no {RESULTS} yet; run its train command again")
        return json.loads((self.folder / RESULTS).read())

    @cached_property
    def warm(self) -> dict[str, np.ndarray]:
        """Of a warm start: each row's id in the earlier run or -1, by table; and `left_out`."""
        return safetensors.numpy.load((self.folder / WARM).read())

    @property
    def left_out(self) -> np.ndarray:
        """The held-out triples that an earlier run trained on, and that no score may count."""
        return self.warm["left_out"] if self.options.init_from else NO_EDGES

    def metrics(self) -> list[dict[str, Any]]:
        return read_metrics(self.folder)

    def info(self) -> dict[str, Any]:
        latest = self.checkpoint["latest"]
        return {
            **self.dataset.info(),
            "model": self.options.model,
            "epochs_done": len(self.metrics()),
            "finished": bool(latest and latest["progress"]["finished"]),
            "options": self.manifest["options"],
        }


def read_metrics(run: PathLike | Location) -> list[dict[str, Any]]:
    file = Location.of(run) / METRICS
    return [json.loads(line) for line in file.read().splitlines()] if file.exists() else []


def saved_epochs(run: PathLike) -> int:
    """Those that a resumed job does not train again."""
    latest = (Location.of(run) / CHECKPOINT).exists() and RunFolder(run).checkpoint["latest"]
    return latest["progress"]["epoch"] if latest else 0


@contextmanager
def pinned(folder: PathLike | Location) -> Iterator[RunFolder]:
    """The run as it is now. On a local disk, a running job leaves its snapshots until the exit."""
    while True:
        with ExitStack() as stack:
            run = RunFolder(folder)
            names = [
                run.checkpoint[role]["folder"]
                for role in ("latest", "best")
                if run.checkpoint[role]
            ]
            for name in names:
                stack.enter_context((run.folder / name).leased())
            is_whole = all((run.folder / name).exists() for name in names)
            if is_whole or RunFolder(folder).checkpoint == run.checkpoint:
                yield run
                return
