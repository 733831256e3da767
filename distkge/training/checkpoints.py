"""Saves snapshots: shards first, then one manifest, and only then are older shards deleted."""

import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from typing import Any

from distkge.store.run import CHECKPOINT, SNAPSHOTS, RunFolder
from distkge.store.shards import write_shard
from distkge.support.ahead import ahead
from distkge.support.console import progress
from distkge.support.storage import Location, write_manifest
from distkge.tables.table import STATE, VALUES, Table
from distkge.training.trainer import Trainer

Snapshot = dict[str, Any]


class Checkpoints:
    """Its methods are collective, and are for use between blocks."""

    def __init__(self, run: RunFolder, trainer: Trainer) -> None:
        self._folder, self._trainer = run.folder, trainer
        self._tables, self._group = trainer.tables, trainer.group
        self.latest: Snapshot | None = run.checkpoint["latest"]
        self.best: Snapshot | None = run.checkpoint["best"]
        self._dataset = run.dataset.fingerprint

    def save_best(self, valid_mrr: float) -> None:
        with self._trainer.stopwatch("saving"):
            self.best = {**self._write([VALUES]), "valid_mrr": valid_mrr}
            self._publish()

    def save_latest(self) -> None:
        with self._trainer.stopwatch("saving"):
            self.latest = {
                **self._write([VALUES, STATE]),
                "progress": asdict(self._trainer.progress),
            }
            self._publish()

    def _write(self, parts: list[int]) -> Snapshot:
        folder = f"{SNAPSHOTS}/{self._group.on_rank_zero(lambda: uuid.uuid4().hex[:12])}"
        wanted = {
            name + ".state" * part: (table, part)
            for name, table in self._tables.items()
            for part in parts
            if table.widths[part]
        }
        try:
            with self._group.sharing_errors():
                mine = {name: self._shards(folder, name, *what) for name, what in wanted.items()}
        except BaseException:  # a full disk gets its space back
            if self._group.rank == 0:
                (self._folder / folder).remove()
            raise
        written, tables = self._group.gather(mine), {}
        for name, (table, part) in wanted.items():
            shards = sorted((s for rank in written for s in rank[name]), key=lambda s: s["start"])
            tables[name] = {"width": table.widths[part], "shards": shards}
        partitions, epoch = self._trainer.plan.layout.partitions, self._trainer.progress.epoch
        return {"folder": folder, "partitions": partitions, "tables": tables, "epoch": epoch}

    def _shards(self, folder: str, name: str, table: Table, part: int) -> list[dict[str, Any]]:
        spans, shards = table.spans(), []
        write = partial(write_shard, self._folder, folder, name)
        with (
            ThreadPoolExecutor(2) as pool,
            progress(f"saving {name}", len(spans), "files") as advance,
        ):
            for shard in ahead((partial(write, s, table.read(s, part)) for s in spans), pool, 1):
                shards.append(shard)
                advance(1)
        return shards

    def _publish(self) -> None:
        def publish() -> None:
            manifest = {"dataset": self._dataset, "latest": self.latest, "best": self.best}
            write_manifest(self._folder / CHECKPOINT, "checkpoint", manifest)
            clear_snapshots(self._folder, manifest)

        self._group.on_rank_zero(publish)


def clear_snapshots(run: Location, checkpoint: dict[str, Any]) -> None:
    """Delete those that the checkpoint does not name. One that is being read stays for now."""
    kept = {checkpoint[role]["folder"] for role in ("latest", "best") if checkpoint[role]}
    for name in (run / SNAPSHOTS).children():
        if f"{SNAPSHOTS}/{name}" not in kept and re.fullmatch("[0-9a-f]{12}", name):
            (run / SNAPSHOTS / name).remove_unless_leased()
