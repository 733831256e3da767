"""A trained run, answering by name. This is what `distkge.load` and `distkge.train` return."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from distkge import answering
from distkge.answering import Asking, Odds
from distkge.importing.options import READING, ImportOptions
from distkge.inference.loaded import Loaded
from distkge.models import Model
from distkge.opened import Opened
from distkge.options import JobOptions, TrainOptions
from distkge.outputs.listing import Listing, check_suffix
from distkge.parallel.group import Group
from distkge.store.run import RunFolder
from distkge.support.declare import build, flag, suggestion
from distkge.support.errors import UserError
from distkge.support.storage import Location, PathLike
from distkge.tables.reader import look_up

NO_OPTIONS = ImportOptions()


class Run:
    """From its second call on, it keeps rows, names and filters in memory as far as they fit.

    Each call answers from one model: the run's when the call began. Threads may share a run.
    Each process works alone. Under torchrun, `together=True` shares a call among the ranks, which
    must then all make it. `reading` takes the options of `prepare` that say how to read a file.
    """

    def __init__(
        self,
        folder: PathLike,
        model: str | type[Model] | None,
        job: JobOptions,
        labels: PathLike | None = None,
    ) -> None:
        self._opened = Opened(folder, model, job, labels)
        self.folder, self.dataset = self._opened.folder, self._opened.dataset

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @property
    def stored(self) -> RunFolder:
        """The run's folder as it is now."""
        return self._opened.stored

    @property
    def options(self) -> TrainOptions:
        return self.stored.options

    def info(self) -> dict[str, Any]:
        return self.stored.info()

    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl."""
        return self.stored.metrics()

    def results(self) -> dict[str, Any]:
        """What results.json has: the final scores, the options and the versions."""
        return self.stored.results()

    def entities(self, type: str | None = None) -> pa.Table:
        """Their name, any type and label, and their degree in train; of one `type`, if given."""
        graph = self._opened.graph
        return (
            graph.names.table() if type is None else graph.names.table().take(graph.of_type(type))
        )

    def relations(self) -> pa.Table:
        """Their name, their train edges, and on a typed graph the types of their two sides."""
        return self.dataset.relation_rows

    def embeddings(self, names: Sequence[str]) -> np.ndarray:
        """float32 [names, dim]"""
        return self._rows("entities", self._opened.graph.names.entity_ids(_several(names)))

    def relation_embeddings(self, names: Sequence[str], reverse: bool = False) -> np.ndarray:
        """float32 [names, relation width]; with `reverse`, those of the reciprocal relations."""
        if reverse and not self.options.reciprocal:
            raise UserError("this run has no reciprocal relations")
        ids = self._opened.graph.names.relation_ids(_several(names))
        return self._rows("relations", ids + reverse * self.dataset.relations)

    def query_vectors(
        self,
        *,
        heads: Sequence[str] | None = None,
        relation: str,
        tails: Sequence[str] | None = None,
    ) -> np.ndarray:
        """float32 [names, dim], to search an index of the embeddings by the model's comparator."""
        if (heads is None) == (tails is None):
            raise UserError("give either heads or tails")
        asked = _several(tails if heads is None else heads), relation, heads is None
        return self._opened.use(lambda loaded: answering.query_vectors(loaded, *asked))

    def evaluate(
        self,
        split: str | None = None,
        *,
        triples: Any = None,
        by: Sequence[str] = (),
        typed: bool = False,
        baseline: bool = False,
        limit: int | None = None,
        at: int | Sequence[int] = (),
        ranks: PathLike | None = None,
        candidates: Any = None,
        false_triples: Any = None,
        together: bool = False,
        **reading: Any,
    ) -> dict[str, Any]:
        """Filtered ranking of a split (test) or of new `triples`, `by` relation, side or kind.

        `at` adds the recall and NDCG of lists of that length, and `ranks` names a file for each
        triple's ranks. Two other protocols stand alone: ranking among given `candidates`, and
        telling the test split from `false_triples`. For either, True takes those that came with
        the graph.
        """
        from distkge import judging

        opened, at = self._opened, _several(at)
        options = self._to_rank(split, triples, limit, reading, false_triples not in (None, True))
        for count in at:
            _check_count("--at", count)
        if ranks:
            check_suffix(ranks)
        if candidates is not None or false_triples:
            if ranks:
                raise UserError("--ranks is for ranking against all entities")
            others = triples is not None or by or typed or baseline or limit or at
            if others or (false_triples and (split or candidates is not None)):
                raise UserError(
                    "--candidates takes only --split, and --false-triples no other option"
                )
            if false_triples:
                return opened.use(
                    lambda x: judging.classification(opened, x, false_triples, options), together
                )
            return opened.use(
                lambda x: judging.among_candidates(opened, x, candidates, split or "test"),
                together,
                True,
            )
        ranked, notes = judging.to_rank(opened, split, triples, limit, options)
        if at and (together or limit):
            raise UserError(
                "--at needs all the triples, in one process; leave out --limit and torchrun"
            )
        asked = (
            ranked,
            None if triples is not None else split or "test",
            at,
            _several(by),
            typed,
            baseline,
            ranks,
        )
        return opened.use(lambda loaded: judging.ranking(opened, loaded, *asked), together) | notes

    def ranks(
        self,
        split: str | None = None,
        *,
        triples: Any = None,
        typed: bool = False,
        limit: int | None = None,
        together: bool = False,
        **reading: Any,
    ) -> pa.Table:
        """The triples that `evaluate` would rank, each with its `tail_rank` and `head_rank`."""
        from distkge import judging

        options = self._to_rank(split, triples, limit, reading)
        ranked, _ = judging.to_rank(self._opened, split, triples, limit, options)
        return self._opened.use(lambda loaded: judging.rank_table(loaded, ranked, typed), together)

    def predict(
        self,
        *,
        head: str | None = None,
        relation: str | None = None,
        tail: str | None = None,
        top: int = 10,
        include_known: bool = False,
        candidates: Sequence[str] | None = None,
        any_type: bool = False,
        probability: bool = False,
        base_rate: float | None = None,
        false_triples: Any = None,
        **reading: Any,
    ) -> Listing:
        """The best of what is left open: tails, heads, a pair's relations, or a relation's pairs.

        Known triples are left out. Candidates are the given ones, or else, on a typed graph, those
        of the types that the relation takes. With `probability`, see `score`.
        """
        graph, is_query = self._opened.graph, (head is None) != (tail is None)
        how = _reading(reading, false_triples not in (None, True))
        odds = self._odds(probability, base_rate, false_triples, how)
        if is_query and relation is None and graph.relations == 1:
            relation = graph.names.relations[0]
        if is_query and relation is not None and candidates is not None:
            candidates = graph.qualified(_several(candidates), relation, head is None)
        asking = self._asking(top, include_known, candidates, any_type, odds)
        if is_query and relation is not None:
            anchors = graph.qualified([tail if head is None else head], relation, tail is None)
            query = anchors, [relation], np.array([head is None])
            return self._opened.use(lambda x: answering.entities(x, *query, asking)[0])
        if candidates is not None or (relation is None) == (head is None or tail is None):
            raise UserError(
                "give --relation with either --head or --tail, and any --candidates;"
                " or --relation alone; or --head and --tail"
            )
        if relation is not None:
            return self._opened.use(lambda x: answering.pairs(x, relation, asking), keep=True)
        return self._opened.use(lambda x: answering.relations(x, [head, tail], asking))

    def predict_many(
        self,
        queries: Any,
        *,
        top: int = 10,
        include_known: bool = False,
        candidates: Sequence[str] | None = None,
        any_type: bool = False,
        allow_unknown: bool = False,
        probability: bool = False,
        base_rate: float | None = None,
        false_triples: Any = None,
        **reading: Any,
    ) -> Listing:
        """For triples with "?" as their head or tail: head, relation, tail and `answers`.

        With `allow_unknown`, a query with an unknown name or of the wrong type gets no answers.
        """
        odds = self._odds(probability, base_rate, false_triples, _reading(reading, True))
        columns = (x.to_pylist() for x in self._read_triples(queries, reading))
        triples = list(zip(*columns, strict=True))
        if candidates is not None:
            directions = {(relation, head == answering.UNKNOWN) for head, relation, _ in triples}
            if len(directions) == 1:
                candidates = self._opened.graph.qualified(_several(candidates), *directions.pop())
        asked = triples, self._asking(top, include_known, candidates, any_type, odds), allow_unknown
        return self._opened.use(lambda loaded: answering.many(loaded, *asked))

    def score(self, triples: Any, **options: Any) -> np.ndarray:
        """The last column of `scores`, as float32, with NaN for an unknown name."""
        return self.scores(triples, **options).columns[-1].combine_chunks().to_numpy(False, True)

    def scores(
        self,
        triples: Any,
        *,
        allow_unknown: bool = False,
        both: bool = False,
        probability: bool = False,
        base_rate: float | None = None,
        false_triples: Any = None,
        **reading: Any,
    ) -> pa.Table:
        """The triples in order, with a `score`; by `both` directions, if asked.

        A `probability` is fitted on the validation split, against `false_triples` if there are any.
        It assumes that a share `base_rate` (0.5) of such triples as are asked about is true.
        """
        odds = self._odds(probability, base_rate, false_triples, _reading(reading, True))
        asked = self._read_triples(triples, reading), not allow_unknown, both, odds
        return self._opened.use(lambda loaded: answering.scores(loaded, *asked))

    def neighbors(
        self,
        name: str | Sequence[str],
        top: int = 10,
        *,
        type: str | None = None,
        allow_unknown: bool = False,
    ) -> Listing:
        """The entities whose embeddings have the highest cosine with this one's, of a `type`.

        For several names: each as `entity`, with its `answers`.
        """
        _check_count("--top", top)
        opened, names = self._opened, _several(name)
        asked = opened.graph, names, top, type, allow_unknown
        if opened.has_code:
            found = opened.use(
                lambda x: answering.neighbors(x.scorer.entities, x.scorer.group, *asked)
            )
        else:
            found = opened.read(
                lambda run, group: answering.neighbors(run.rows("entities"), group, *asked)
            )
        if isinstance(name, str) or not isinstance(name, Iterable):
            return found[0]
        return Listing({"entity": str(x), "answers": y} for x, y in zip(names, found, strict=True))

    def with_entities(self, triples: Any, **reading: Any) -> "Run":
        """A run that also knows the new names of these edges, by rows that are fitted to them.

        Nothing is stored, and the model stays as it is now.
        """
        columns, other = self._read_triples(triples, reading, truth=True), copy.copy(self)

        def extend(loaded: Loaded) -> Loaded:
            return answering.extended(loaded, columns).kept(self._opened.job, loaded.held_bytes)

        other._opened = self._opened.fixed_to(extend)
        return other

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

        if self._opened.graph.entities > self.dataset.entities:
            raise UserError("an export has no added entities; take their rows from `embeddings`")
        settings = Location.of(out), format, partitions, replace
        return self._opened.read(lambda run, group: export(run, *settings, group), together)

    def report(self, out: PathLike | None = None) -> str:
        """Write one self-contained HTML page, by default RUN/report.html. Returns its path."""
        from distkge.outputs.report import write_report

        return self._opened.read(
            lambda run, group: write_report(run, self._opened.load(run, group), out)
        )

    def _rows(self, table: str, ids: np.ndarray) -> np.ndarray:
        if not self._opened.has_code:
            return self._opened.read(lambda run, _: look_up(run.rows(table), ids, Group()).numpy())
        return self._opened.use(
            lambda x: look_up(getattr(x.scorer, table), ids, x.scorer.group).cpu().numpy()
        )

    def _read_triples(
        self, triples: Any, reading: dict[str, Any], truth: bool | None = None
    ) -> list[pa.Array]:
        from distkge.inference.triples import read_triples

        return read_triples(triples, _reading(reading, True), self.dataset, truth)

    def _to_rank(
        self,
        split: str | None,
        triples: Any,
        limit: int | None,
        reading: dict[str, Any],
        has_file: bool = False,
    ) -> ImportOptions:
        """Check the arguments that choose triples to rank."""
        if split and triples is not None:
            raise UserError("give --split or --triples, not both")
        if split and split not in self.dataset.sizes:
            raise UserError(f"--split takes train, valid or test; not {split!r}")
        if limit is not None:
            _check_count("--limit", limit)
        return _reading(reading, has_file or triples is not None)

    def _asking(
        self, top: int, include_known: bool, candidates: Any, any_type: bool, odds: Odds | None
    ) -> Asking:
        _check_count("--top", top)
        among = None if candidates is None else self._opened.candidates(_several(candidates))
        typed = bool(self._opened.graph.types) and not any_type
        return Asking(top, include_known, among, typed, odds)

    def _odds(
        self, probability: bool, base_rate: float | None, false_triples: Any, reading: ImportOptions
    ) -> Odds | None:
        if not probability:
            if base_rate is not None or false_triples:
                raise UserError("--base-rate and --false-triples are for --probability")
            return None
        if base_rate is not None and not 0 < base_rate < 1:
            raise UserError(f"--base-rate must lie between 0 and 1, not {base_rate}")
        from distkge.judging import calibration

        return Odds(
            lambda loaded: calibration(self._opened, loaded, false_triples, reading),
            base_rate or 0.5,
        )


def _several(names: Any) -> list[Any]:
    if isinstance(names, list):
        return names
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]


def _reading(options: dict[str, Any], has_triples: bool) -> ImportOptions:
    for name in options:
        if name not in READING:
            raise UserError(f"there is no option {name!r} here{suggestion(name, READING)}")
        if not has_triples:
            raise UserError(f"{flag(name)} says how to read triples, and none are given")
    return build(ImportOptions, options) if options else NO_OPTIONS


def _check_count(option: str, count: int) -> None:
    if count < 1:
        raise UserError(f"{option} must be at least 1, not {count}")
