"""Saves snapshots: shards first, then one manifest, and only then are older shards deleted.

All ranks write their shards at once. A rank with the memory for a copy writes behind training.
"""

import re
import uuid
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from torch import Tensor

from distkge.store.run import CHECKPOINT, SNAPSHOTS, RunFolder
from distkge.store.shards import Shard, write_shard, write_tensors
from distkge.support.ahead import ahead
from distkge.support.console import progress
from distkge.support.storage import Location, write_manifest
from distkge.tables.table import STATE, VALUES
from distkge.training.trainer import Trainer

Snapshot = dict[str, Any]
Piece = tuple[str, range, Tensor]  # of a table or its state
WRITERS = 2


@dataclass(frozen=True)
class Save:
    """One that is under way. `roles` has what the latest or the best adds to the snapshot."""

    snapshot: Snapshot
    roles: dict[str, dict[str, Any]]
    shards: Future[list[tuple[str, Shard]]]  # this rank's files, each with what it is a part of


class Checkpoints:
    """Its methods are collective, and are for use between blocks. One save follows another."""

    def __init__(self, run: RunFolder, trainer: Trainer) -> None:
        self._folder, self._trainer, self._group = run.folder, trainer, trainer.group
        self._saved: dict[str, Any] = {role: run.checkpoint[role] for role in ("latest", "best")}
        self._dataset = run.dataset.fingerprint
        self._behind, self._is_closed = ThreadPoolExecutor(1), False
        self._save: Save | None = None
        # The `epoch` and `valid_mrr` of the best model, which may be on its way to the disk.
        self.best: dict[str, Any] | None = self._saved["best"]

    @property
    def is_writing(self) -> bool:
        """On this rank."""
        return bool(self._save and not self._save.shards.done())

    def forget_best(self) -> None:
        self.best = self._saved["best"] = None

    def save(self, latest: bool = False, valid_mrr: float | None = None, now: bool = False) -> None:
        """Begin to save the tables: as the `latest`, with its `valid_mrr` as the best, or as both.

        With `now`, it is published before this returns.
        """
        self.finish()
        trainer = self._trainer
        roles: dict[str, dict[str, Any]] = {}
        if latest:
            roles["latest"] = {"progress": asdict(trainer.progress)}
        if valid_mrr is not None:
            self.best = roles["best"] = {"valid_mrr": valid_mrr, "epoch": trainer.progress.epoch}
        wanted = {
            name + ".state" * part: (table, part)
            for name, table in trainer.tables.items()
            for part in (VALUES, STATE)[: 1 + latest]
            if table.widths[part]
        }
        pieces = (
            (name, span, table.read(span, part))
            for name, (table, part) in wanted.items()
            for span in table.spans()
        )
        dense = trainer.parameters.saved(latest) if self._group.rank == 0 else {}
        with trainer.stopwatch("saving"):
            folder = f"{SNAPSHOTS}/{self._group.on_rank_zero(lambda: uuid.uuid4().hex[:12])}"
            snapshot = {
                "folder": folder,
                "partitions": trainer.plan.layout.partitions,
                "tables": {name: table.widths[part] for name, (table, part) in wanted.items()},
                "epoch": trainer.progress.epoch,
            }
            if trainer.plan.saves_behind and not now:
                copies = [(name, span, x.to("cpu", copy=True)) for name, span, x in pieces]
                shards = self._behind.submit(self._write, folder, copies, dense)
            else:
                shards = Future()
                try:
                    shards.set_result(self._write(folder, pieces, dense))
                except Exception as error:  # `finish` tells the other ranks
                    shards.set_exception(error)
            self._save = Save(snapshot, roles, shards)
        if now or not trainer.plan.saves_behind:
            self.finish()

    def finish(self) -> None:
        """Wait for the save that is under way, if there is one, and publish it."""
        if not (save := self._save):
            return
        with self._trainer.stopwatch("saving"):
            self._save, snapshot = None, save.snapshot
            try:
                with self._group.sharing_errors():
                    mine = save.shards.result()
            except BaseException:  # a full disk gets its space back
                if self._group.rank == 0 and save.shards.done():
                    (self._folder / snapshot["folder"]).remove()
                raise
            tables = {k: {"width": width, "shards": []} for k, width in snapshot["tables"].items()}
            written = [pair for pairs in self._group.gather(mine) for pair in pairs]
            for name, shard in sorted(written, key=lambda pair: pair[1].get("start", 0)):
                if name in tables:
                    tables[name]["shards"].append(shard)
                else:
                    snapshot[name] = shard
            for role, facts in save.roles.items():
                kept = {k: v for k, v in tables.items() if role == "latest" or ".state" not in k}
                self._saved[role] = {**snapshot, "tables": kept, **facts}
            self._group.on_rank_zero(self._publish)

    def close(self) -> None:
        """Not collective. A save that is under way is given up, and the next one clears it."""
        self._is_closed = True
        self._behind.shutdown()

    def _write(
        self, folder: str, pieces: Iterable[Piece], dense: dict[str, dict[str, Tensor]]
    ) -> list[tuple[str, Shard]]:
        def write(piece: Piece) -> tuple[str, Shard]:
            return piece[0], write_shard(self._folder, folder, *piece)

        shards = [
            (k, write_tensors(self._folder, f"{folder}/{k}.safetensors", v))
            for k, v in dense.items()
        ]
        tasks = (partial(write, piece) for piece in pieces if not self._is_closed)
        with ThreadPoolExecutor(WRITERS) as pool, progress("saving", None, "files") as advance:
            for shard in ahead(tasks, pool, WRITERS - 1):
                shards.append(shard)
                advance(1)
        return shards

    def _publish(self) -> None:
        manifest = {"dataset": self._dataset, **self._saved}
        write_manifest(self._folder / CHECKPOINT, "checkpoint", manifest)
        clear_snapshots(self._folder, manifest)


def clear_snapshots(run: Location, checkpoint: dict[str, Any]) -> None:
    """Delete those that the checkpoint does not name. One that is being read stays for now."""
    kept = {checkpoint[role]["folder"] for role in ("latest", "best") if checkpoint[role]}
    for name in (run / SNAPSHOTS).children():
        if f"{SNAPSHOTS}/{name}" not in kept and re.fullmatch("[0-9a-f]{12}", name):
            (run / SNAPSHOTS / name).remove_unless_leased()
