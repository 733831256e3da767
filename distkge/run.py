"""A trained run, answering by name. This is what `distkge.load` and `distkge.train` return."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import count
from typing import Any, TypeVar

import numpy as np

from distkge.importing.options import READING, ImportOptions
from distkge.inference import prediction
from distkge.inference.candidates import by_list, by_type
from distkge.inference.names import Names
from distkge.inference.ranking import triples_to_rank
from distkge.inference.scoring import Scorer
from distkge.models import Model
from distkge.models.registry import build_model, find_model, model_name
from distkge.options import JobOptions, TrainOptions
from distkge.parallel.group import Group
from distkge.parallel.join import alone, join
from distkge.store.run import RunFolder, pinned
from distkge.store.shards import MissingShard
from distkge.support.console import silenced
from distkge.support.declare import build, flag, suggestion
from distkge.support.errors import TrainingError, UserError
from distkge.support.storage import Location, PathLike
from distkge.tables.reader import look_up

T = TypeVar("T")
UNKNOWN = "?"  # the side to predict, in a file of queries
MOST_TRIES = 20  # of a call whose snapshot a running job replaces
Predictions = list[dict[str, Any]]  # rank, name and score, best first


class Run:
    """Its methods stream the embeddings from the run's folder, and need less memory than they take.

    Each call answers from one model: the run's when the call began.
    Each process works alone. Under torchrun, `together=True` shares a call among the ranks, which
    must then all make it. `reading` takes the options of `prepare` that say how to read a file.
    """

    def __init__(self, folder: PathLike, model: str | type[Model] | None, job: JobOptions) -> None:
        opened = RunFolder(folder)
        self.folder, self.dataset, self._id = opened.folder, opened.dataset, opened.manifest["id"]
        self._kind, self._job = model, job

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @property
    def stored(self) -> RunFolder:
        """The run's folder as it is now."""
        return self._same(RunFolder(self.folder))

    @property
    def options(self) -> TrainOptions:
        return self.stored.options

    def info(self) -> dict[str, Any]:
        return self.stored.info()

    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl."""
        return self.stored.metrics()

    def embeddings(self, names: Sequence[str]) -> np.ndarray:
        """float32 [names, dim]"""
        return self._rows("entities", self._names.entity_ids(_several(names)))

    def relation_embeddings(self, names: Sequence[str], reverse: bool = False) -> np.ndarray:
        """float32 [names, relation width]; with `reverse`, those of the reciprocal relations."""
        if reverse and not self.options.reciprocal:
            raise UserError("this run has no reciprocal relations")
        ids = self._names.relation_ids(_several(names))
        return self._rows("relations", ids + reverse * self.dataset.relations)

    def evaluate(
        self,
        split: str | None = None,
        *,
        triples: Any = None,
        by: Sequence[str] = (),
        typed: bool = False,
        baseline: bool = False,
        limit: int | None = None,
        together: bool = False,
        **reading: Any,
    ) -> dict[str, Any]:
        """Filtered ranking of a split (test) or of new `triples`, `by` relation, side or kind."""
        from distkge.inference.evaluation import evaluate

        _reading(reading, triples is not None)
        if split and triples is not None:
            raise UserError("give --split or --triples, not both")
        split = split or "test"
        if split not in self.dataset.sizes:
            raise UserError(f"--split takes train, valid or test; not {split!r}")
        if limit is not None:
            _check_count("--limit", limit)
        if triples is None:
            ranked, left_out = triples_to_rank(self.stored, split, limit)
            notes = {"split": split} | ({"left_out": left_out} if left_out else {})
        else:
            ids = self._triple_ids(triples, reading, required=False)[1]
            known = ids[(ids >= 0).all(1)]
            ranked = np.random.default_rng(0).permutation(np.unique(known, axis=0))[:limit]
            notes = {"split": "given triples", "unknown": len(ids) - len(known)}
        if not len(ranked):
            raise UserError(
                f"this run has no {split} triples to rank"
                if triples is None
                else "none of these triples has names that the run knows"
            )
        asked = ranked, _several(by), typed, baseline
        return self._score(lambda scorer: evaluate(self.dataset, scorer, *asked), together) | notes

    def predict(
        self,
        *,
        head: str | None = None,
        relation: str,
        tail: str | None = None,
        top: int = 10,
        include_known: bool = False,
        candidates: Sequence[str] | None = None,
        any_type: bool = False,
        **unknown: Any,
    ) -> Predictions:
        """The best tails for a head, or heads for a tail, with the options of `predict_many`."""
        _reading(unknown, False)
        if (head is None) == (tail is None):
            raise UserError("give either a head or a tail")
        anchor = self._names.entity_ids([tail if head is None else head])  # type: ignore[list-item]
        direction = self._names.relation_ids([relation]) + (head is None) * self.dataset.relations
        asked = np.stack([anchor, direction], 1)
        return self._answers(asked, top, include_known, candidates, any_type)[0]

    def predict_many(
        self,
        queries: Any,
        *,
        top: int = 10,
        include_known: bool = False,
        candidates: Sequence[str] | None = None,
        any_type: bool = False,
        **reading: Any,
    ) -> list[dict[str, Any]]:
        """For triples with "?" as their head or tail: head, relation, tail and `answers`.

        Known triples are left out. Candidates are the given ones, or else, on a typed graph, those
        of the types that the relation takes.
        """
        from distkge.inference.triples import read_triples

        columns = read_triples(queries, _reading(reading, True), self.dataset)
        triples = list(zip(*(column.to_pylist() for column in columns), strict=True))
        for head, relation, tail in triples:
            if (head == UNKNOWN) == (tail == UNKNOWN):
                raise UserError(
                    f"the query {head, relation, tail} needs one {UNKNOWN}, as head or tail"
                )
        anchors = self._names.entity_ids([t if h == UNKNOWN else h for h, _, t in triples])
        for_heads = np.array([head == UNKNOWN for head, _, _ in triples], bool)
        directions = self._names.relation_ids(columns[1]) + for_heads * self.dataset.relations
        asked = np.stack([anchors, directions], 1)
        found = self._answers(asked, top, include_known, candidates, any_type)
        return [
            {"head": head, "relation": relation, "tail": tail, "answers": answers}
            for (head, relation, tail), answers in zip(triples, found, strict=True)
        ]

    def score(self, triples: Any, *, allow_unknown: bool = False, **reading: Any) -> np.ndarray:
        """A float32 score for each triple, in order; NaN for an unknown name, if allowed."""
        return self.scored(triples, allow_unknown=allow_unknown, **reading)[1]

    def scored(
        self, triples: Any, *, allow_unknown: bool = False, **reading: Any
    ) -> tuple[list[Any], np.ndarray]:
        """The heads, relations and tails as they were read, and their scores."""
        columns, ids = self._triple_ids(triples, reading, required=not allow_unknown)
        known, scores = (ids >= 0).all(1), np.full(len(ids), np.nan, np.float32)
        scores[known] = self._score(lambda scorer: prediction.score(scorer, ids[known]))
        return columns, scores

    def neighbors(self, name: str, top: int = 10) -> Predictions:
        """The entities whose embeddings have the highest cosine with this one's."""
        _check_count("--top", top)
        one, top = int(self._names.entity_ids([name])[0]), min(top, self.dataset.entities)
        ids, cosines = self._read(
            lambda run, group: prediction.neighbors(run.rows("entities"), one, top, group)
        )
        return self._named(ids[None], cosines[None])[0]

    def export(
        self,
        out: PathLike,
        format: str = "parquet",
        *,
        partitions: int | None = None,
        replace: bool = False,
        together: bool = False,
    ) -> dict[str, Any]:
        """Write parquet, npy, safetensors, tsv or word2vec files. Returns their model.json.

        An earlier export of this run is replaced, and with `replace` that of any run.
        """
        from distkge.outputs.export import export

        settings = Location.of(out), format, partitions, replace
        return self._read(lambda run, group: export(run, *settings, group), together)

    def report(self, out: PathLike | None = None) -> str:
        """Write one self-contained HTML page, by default RUN/report.html. Returns its path."""
        from distkge.outputs.report import write_report

        return self._read(lambda run, group: write_report(run, self._scorer(run, group), out))

    @cached_property
    def _names(self) -> Names:
        return Names(self.dataset)

    @cached_property
    def _model(self) -> Model:
        name = self.options.model
        if name.startswith("custom:") and self._kind is None:
            raise UserError(
                f"a run holds no code, so name this one's model: --model FILE.py:{name[7:]}"
            )
        kind = find_model(self._kind or name)
        model = build_model(kind, self.options)
        if (model_name(kind), model.relation_width) != (name, self.stored.model["relation_width"]):
            raise UserError(f"{kind.__name__} is not the model that this run trained ({name})")
        return model

    def _read(self, work: Callable[[RunFolder, Group], T], together: bool = False) -> T:
        """Do work on one snapshot, which is rank 0's. If a running job deletes it, start again."""
        with silenced(self._job.quiet), (join if together else alone)(self._job) as group:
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

    def _same(self, run: RunFolder) -> RunFolder:
        if (run.manifest["id"], run.dataset.fingerprint) != (self._id, self.dataset.fingerprint):
            raise UserError(f"{self.folder} now holds another run; load it again")
        run.dataset = self.dataset  # which has its footers at hand
        return run

    def _score(self, work: Callable[[Scorer], T], together: bool = False) -> T:
        return self._read(lambda run, group: work(self._scorer(run, group)), together)

    def _scorer(self, run: RunFolder, group: Group) -> Scorer:
        return Scorer.of_run(run, self._model, self._job, group)

    def _rows(self, table: str, ids: np.ndarray) -> np.ndarray:
        return self._read(lambda run, _: look_up(run.rows(table), ids, Group()).numpy())

    def _triple_ids(
        self, triples: Any, reading: dict[str, Any], required: bool
    ) -> tuple[list, np.ndarray]:
        from distkge.inference.triples import read_triples, triple_ids

        columns = read_triples(triples, _reading(reading, True), self.dataset)
        return columns, triple_ids(columns, self._names, required)

    def _answers(
        self,
        queries: np.ndarray,
        top: int,
        include_known: bool,
        candidates: Sequence[str] | None,
        any_type: bool,
    ) -> list[Predictions]:
        _check_count("--top", top)
        mask, top = None, min(top, self.dataset.entities)
        if candidates is not None:
            if not len(allowed := self._names.entity_ids(_several(candidates))):
                raise UserError("--candidates has no names")
            mask = by_list(allowed)
        elif self.dataset.manifest["types"] and not any_type:
            mask = by_type(self.dataset)
        settings = queries, top, include_known, mask
        found = self._score(lambda scorer: prediction.predict(self.dataset, scorer, *settings))
        return self._named(*found)

    def _named(self, ids: np.ndarray, scores: np.ndarray) -> list[Predictions]:
        found = scores > -np.inf
        names = iter(self._names.entities(ids[found]))
        return [
            [
                {"rank": i, "name": next(names), "score": float(s)}
                for i, s in enumerate(row[kept], 1)
            ]
            for row, kept in zip(scores, found, strict=True)
        ]


def _several(names: Any) -> list[Any]:
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]


def _reading(options: dict[str, Any], has_triples: bool) -> ImportOptions:
    for name in options:
        if name not in READING:
            raise UserError(f"there is no option {name!r} here{suggestion(name, READING)}")
        if not has_triples:
            raise UserError(f"{flag(name)} says how to read triples, and none are given")
    return build(ImportOptions, options)


def _check_count(option: str, count: int) -> None:
    if count < 1:
        raise UserError(f"{option} must be at least 1, not {count}")
