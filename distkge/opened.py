"""A run that is open for answering. It keeps its model in memory once it is asked twice."""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import cache, cached_property
from itertools import count
from typing import Any, TypeVar

import numpy as np

from distkge.importing.options import ImportOptions
from distkge.inference.graph import Graph
from distkge.inference.loaded import Loaded
from distkge.inference.names import Names
from distkge.inference.scoring import Scorer
from distkge.models import Model
from distkge.models.registry import build_model, find_model, model_name
from distkge.options import JobOptions
from distkge.parallel.devices import is_as_needed
from distkge.parallel.group import Group
from distkge.parallel.join import alone, join
from distkge.store.run import CHECKPOINT, RunFolder, pinned
from distkge.store.shards import MissingShard
from distkge.support.console import silenced
from distkge.support.errors import TrainingError, UserError
from distkge.support.storage import PathLike

T = TypeVar("T")
MOST_TRIES = 20  # of a call whose snapshot a running job replaces


@cache
def _lock_of(process: int) -> threading.Lock:
    return threading.Lock()


def _loading() -> threading.Lock:
    """One thread loads at a time. A forked process has a lock of its own."""
    return _lock_of(os.getpid())


class Opened:
    """Each call answers from one model: the run's when the call began. Threads may share it."""

    def __init__(
        self,
        folder: PathLike,
        model: str | type[Model] | None,
        job: JobOptions,
        labels: PathLike | None,
    ) -> None:
        opened = RunFolder(folder)
        self.folder, self.dataset, self._id = opened.folder, opened.dataset, opened.manifest["id"]
        self.job, self._kind, self._labels = job, model, labels
        self._checkpoint, self._calls = self.folder / CHECKPOINT, 0
        # The checkpoint's stamp, the folder of its model, and that model as far as it is kept.
        self._kept: tuple[Any, str, Loaded] | None = None
        self._fixed: Loaded | None = None
        self._candidates: tuple[list[str], np.ndarray] = [], np.empty(0, int)

    def fixed_to(self, change: Callable[[Loaded], Loaded]) -> "Opened":
        """One that answers for good from a change of the model as it is now."""
        other, lease = Opened(str(self.folder), self._kind, self.job, self._labels), ExitStack()
        weakref.finalize(other, lease.close)
        lease.enter_context(pinned(self.folder))
        other._fixed = loaded = self.use(change, keep=True)
        other.graph = loaded.graph
        if loaded.is_resident:  # or else a running job must leave the rows on disk
            lease.close()
        return other

    @property
    def stored(self) -> RunFolder:
        """The run's folder as it is now."""
        return self._same(RunFolder(self.folder))

    @cached_property
    def graph(self) -> Graph:
        if self._labels is None:
            return Graph(self.dataset, Names(self.dataset))
        from distkge.importing.nodes import Nodes
        from distkge.importing.sources import node_files

        with node_files(self._labels) as files:
            return Graph(self.dataset, Names(self.dataset, Nodes(files, ImportOptions())))

    def candidates(self, names: list[str]) -> np.ndarray:
        """Their sorted ids. A server asks for the same ones again and again."""
        if (last := self._candidates)[0] != names:
            last = self._candidates = names[:], np.unique(self.graph.names.entity_ids(names))
        if not names:
            raise UserError("--candidates has no names")
        return last[1]

    def use(self, work: Callable[[Loaded], T], together: bool = False, keep: bool = False) -> T:
        """Do work with the model. `keep` is for work that reads the rows many times."""
        self._calls += 1
        if self._fixed or (not together and (keep or self._calls > 1)):
            loaded = self._fixed or self._current()
            if self._fixed or loaded.is_resident:
                is_set = loaded.is_quick and is_as_needed()  # then setting up would double the time
                with silenced(self.job.quiet), nullcontext() if is_set else alone(self.job):
                    return work(loaded)
        return self.read(lambda run, group: work(self.load(run, group)), together)

    def read(self, work: Callable[[RunFolder, Group], T], together: bool = False) -> T:
        """Do work on one snapshot, which is rank 0's. If a running job deletes it, start again."""
        with silenced(self.job.quiet), (join if together else alone)(self.job) as group:
            for attempt in count(1):
                with pinned(self.folder) as run:
                    run.checkpoint = group.gather(self._same(run).checkpoint)[0]
                    try:
                        return work(run, group)
                    except MissingShard:
                        if self.stored.snapshot == run.snapshot:
                            raise
                        if group.size > 1 or attempt == MOST_TRIES:
                            raise TrainingError(
                                f"a job replaces the model of {self.folder} faster than it can be"
                                " read; raise its --checkpoint-seconds, or wait for it"
                            ) from None
        raise AssertionError

    def load(self, run: RunFolder, group: Group) -> Loaded:
        loaded = Loaded(self.graph, Scorer.of_run(run, self._model, self.job, group), run.options)
        if (kept := self._kept) and kept[1] == run.snapshot["folder"]:
            loaded.calibrations = kept[2].calibrations
        return loaded

    @property
    def has_code(self) -> bool:
        """Whether the model's class is known."""
        return (
            "_model" in vars(self) or bool(self._kind) or "custom:" not in self.stored.options.model
        )

    @cached_property
    def _model(self) -> Model:
        options = self.stored.options
        if not self.has_code:
            raise UserError(
                f"a run holds no code, so name its model: --model FILE.py:{options.model[7:]}"
            )
        kind = find_model(self._kind or options.model)
        model = build_model(kind, options)
        if (model_name(kind), model.relation_width) != (
            options.model,
            self.stored.model["relation_width"],
        ):
            raise UserError(
                f"{kind.__name__} is not the model that this run trained ({options.model})"
            )
        return model

    def _current(self) -> Loaded:
        if (kept := self._kept) and kept[0] == self._stamp():
            return kept[2]
        del kept
        with _loading():
            stamp = self._stamp()

            def keep(run: RunFolder, group: Group) -> tuple[Any, str, Loaded]:
                if self._kept and self._kept[1] == run.snapshot["folder"]:
                    return stamp, *self._kept[1:]
                self._kept = None  # its memory makes way
                return stamp, run.snapshot["folder"], self.load(run, group).kept(self.job)

            self._kept = self.read(keep)
            return self._kept[2]

    def _stamp(self) -> Any:
        """It changes whenever the checkpoint does."""
        try:
            if not self._checkpoint.is_local:
                return self._checkpoint.read()
            facts = os.stat(self._checkpoint.path)
        except OSError:
            return object()
        return facts.st_ino, facts.st_mtime_ns, facts.st_size

    def _same(self, run: RunFolder) -> RunFolder:
        if (run.manifest["id"], run.dataset.fingerprint) != (self._id, self.dataset.fingerprint):
            raise UserError(f"{self.folder} now holds another run; load it again")
        run.dataset = self.dataset  # which has its footers at hand
        return run
