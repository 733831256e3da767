"""A run's answers: from names to ids, through `inference`, and back to rows with names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from distkge.inference import prediction
from distkge.inference.classification import Calibration
from distkge.inference.graph import Graph, list_mask
from distkge.inference.loaded import Loaded
from distkge.inference.pairs import best_pairs, best_relations
from distkge.outputs.listing import Listing
from distkge.parallel.group import Group
from distkge.support.console import say, say_once
from distkge.support.errors import UserError
from distkge.tables.reader import ExtendedTable, TableReader

UNKNOWN = "?"  # the side to predict, in a file of queries


@dataclass(frozen=True)
class Odds:
    calibration: Callable[[Loaded], Calibration]
    base_rate: float

    def of(self, loaded: Loaded, triples: np.ndarray) -> np.ndarray:
        calibration, scores = (
            self.calibration(loaded),
            prediction.score(loaded.scorer, triples, True),
        )
        say_once(f"probabilities assume that {100 * self.base_rate:g}% of such triples are true")
        return calibration.probabilities(triples[:, 1], scores, self.base_rate)


@dataclass(frozen=True)
class Asking:
    top: int
    include_known: bool
    among: np.ndarray | None  # sorted ids
    typed: bool
    odds: Odds | None


def entities(
    loaded: Loaded,
    anchors: Sequence[str],
    relations: Sequence[str],
    for_heads: np.ndarray,
    asking: Asking,
    is_lenient: bool = False,
) -> list[Listing]:
    """The best tails or heads of each query. If lenient, one that cannot be asked gets none."""
    graph = loaded.graph
    ids = graph.names.entity_ids(anchors, not is_lenient)
    kinds = graph.names.relation_ids(relations, not is_lenient)
    queries, is_sound = (
        np.array([ids, kinds + for_heads * graph.relations]).T,
        (ids >= 0) & (kinds >= 0),
    )
    if asking.typed and (misfits := is_sound & graph.misfits(*queries.T)).any():
        if not is_lenient:
            at = int(misfits.argmax())
            raise _misfit(graph, anchors[at], *queries[at])
        is_sound &= ~misfits
    top, asked = min(asking.top, graph.entities), queries[is_sound]
    found = loaded.answers(asked, top, asking.include_known, asking.among, asking.typed)
    listings = _listed(graph, found)
    if asking.odds and found:
        triples = np.repeat(asked, [len(ids) for ids, _ in found], 0)
        triples = np.column_stack([triples, np.concatenate([ids for ids, _ in found])])
        is_back = triples[:, 1:2] >= graph.relations
        triples = np.where(is_back, triples[:, ::-1] - [0, graph.relations, 0], triples)
        _add_odds([row for rows in listings for row in rows], asking.odds.of(loaded, triples))
    return _spread(listings, is_sound)


def many(loaded: Loaded, triples: list[tuple], asking: Asking, is_lenient: bool) -> Listing:
    for head, relation, tail in triples:
        if (head == UNKNOWN) == (tail == UNKNOWN):
            raise UserError(
                f"the query {head, relation, tail} needs one {UNKNOWN}, as head or tail"
            )
    anchors = [tail if head == UNKNOWN else head for head, _, tail in triples]
    for_heads = np.array([head == UNKNOWN for head, _, _ in triples], bool)
    found = entities(loaded, anchors, [x[1] for x in triples], for_heads, asking, is_lenient)
    return Listing(
        {"head": head, "relation": relation, "tail": tail, "answers": answers}
        for (head, relation, tail), answers in zip(triples, found, strict=True)
    )


def pairs(loaded: Loaded, name: str, asking: Asking) -> Listing:
    graph = loaded.graph
    relation = int(graph.names.relation_ids([name])[0])
    settings = asking.top, asking.include_known, asking.typed
    heads, tails, scores = best_pairs(graph, loaded.scorer, relation, *settings)
    ends = zip(
        _as_side(graph, "head", heads), _as_side(graph, "tail", tails), scores.tolist(), strict=True
    )
    rows = Listing(
        {"rank": at, **head, "relation": name, **tail, "score": score}
        for at, (head, tail, score) in enumerate(ends, 1)
    )
    if asking.odds:
        _add_odds(
            rows, asking.odds.of(loaded, np.stack([heads, np.full_like(heads, relation), tails], 1))
        )
    return rows


def relations(loaded: Loaded, ends: list[Any], asking: Asking) -> Listing:
    graph = loaded.graph
    head, tail = graph.names.entity_ids(ends).tolist()
    settings = asking.top, asking.include_known, asking.typed
    ids, scores = best_relations(graph, loaded.scorer, head, tail, *settings)
    rows = Listing(
        {"rank": at, "name": graph.names.relations[one], "score": score}
        for at, (one, score) in enumerate(zip(ids, scores.tolist(), strict=True), 1)
    )
    if asking.odds:
        triples = np.stack([np.full_like(ids, head), ids, np.full_like(ids, tail)], 1)
        _add_odds(rows, asking.odds.of(loaded, triples))
    return rows


def scores(
    loaded: Loaded, columns: list[pa.Array], required: bool, both: bool, odds: Odds | None
) -> pa.Table:
    from distkge.inference.triples import triple_ids

    graph = loaded.graph
    ids = triple_ids(columns, graph.names, required)
    known = (ids >= 0).all(1)
    places = pa.array(known.cumsum() - 1, mask=~known)
    table = dict(zip(("head", "relation", "tail"), columns, strict=True))
    for side, at in (("head", 0), ("tail", 2)) if graph.names.is_described and known.any() else ():
        described = pa.Table.from_pylist(_as_side(graph, side, ids[known, at])).drop_columns(side)
        table |= {name: described[name].take(places) for name in described.column_names}
    table["score"] = pa.array(prediction.score(loaded.scorer, ids[known], both)).take(places)
    if odds:
        table["probability"] = pa.array(odds.of(loaded, ids[known]).astype(np.float32)).take(places)
    return pa.table(table)


def neighbors(
    rows: TableReader,
    group: Group,
    graph: Graph,
    names: list[str],
    top: int,
    kind: str | None,
    is_lenient: bool,
) -> list[Listing]:
    ids = graph.names.entity_ids(names, not is_lenient)
    mask = None if kind is None else list_mask(graph.of_type(kind))
    found = zip(
        *prediction.neighbors(rows, ids[ids >= 0], min(top, graph.entities), mask, group),
        strict=True,
    )
    return _spread(_listed(graph, [(a[b > -np.inf], b[b > -np.inf]) for a, b in found]), ids >= 0)


def query_vectors(loaded: Loaded, anchors: list[str], relation: str, for_heads: bool) -> np.ndarray:
    graph, scorer = loaded.graph, loaded.scorer
    if scorer.model.transforms:
        raise UserError(
            f"{loaded.options.model} transforms entities by relation, so no one index serves it"
        )
    ids = graph.names.entity_ids(anchors)
    directions = graph.names.relation_ids([relation]).repeat(len(ids)) + for_heads * graph.relations
    return scorer.ask(ids, directions, swept=False).vectors.cpu().numpy()


def extended(loaded: Loaded, columns: list[pa.Array]) -> Loaded:
    """With rows for the names of these edges that the graph lacks."""
    from distkge.inference.new_entities import fit_rows

    graph, scorer, ends = loaded.graph, loaded.scorer, pa.concat_arrays(columns[::2])
    ids = graph.names.entity_ids(ends, required=False)
    new = ends.filter(ids < 0).dictionary_encode()
    if not len(new):
        raise UserError("these edges name no new entity")
    ids[ids < 0] = graph.entities + new.indices.to_numpy()
    heads, tails = ids.reshape(2, -1)
    triples = np.stack([heads, graph.names.relation_ids(columns[1]), tails], 1).astype(np.int32)
    triples = np.unique(
        np.concatenate([triples, triples[np.isin(triples[:, 1], graph.dataset.undirected), ::-1]]),
        axis=0,
    )
    tied = np.maximum(heads, tails)[np.minimum(heads, tails) < graph.entities] - graph.entities
    for lone in np.setdiff1d(np.arange(len(new.dictionary)), tied)[:1]:
        raise UserError(
            f"the new entity {new.dictionary[lone].as_py()!r} has no edge to a known one;"
            " check the spelling, and give --header yes if it is a column's name"
        )
    rows = fit_rows(graph, scorer, loaded.options, triples, len(new.dictionary))
    scorer = scorer.with_tables(ExtendedTable(scorer.entities, rows), scorer.relations)
    return Loaded(graph.extended(new.dictionary.to_pylist(), triples), scorer, loaded.options)


def _listed(graph: Graph, found: list[tuple[np.ndarray, np.ndarray]]) -> list[Listing]:
    described = iter(
        graph.names.describe(np.concatenate([ids for ids, _ in found])) if found else ()
    )
    return [
        Listing(
            {"rank": at, **next(described), "score": x} for at, x in enumerate(scores.tolist(), 1)
        )
        for _, scores in found
    ]


def _spread(listings: list[Listing], is_sound: np.ndarray) -> list[Listing]:
    if len(listings) < len(is_sound):
        say(f"{len(is_sound) - len(listings):,} queries have an unknown name or the wrong type")
    rest = iter(listings)
    return [next(rest) if sound else Listing() for sound in is_sound.tolist()]


def _as_side(graph: Graph, side: str, ids: np.ndarray) -> list[dict[str, Any]]:
    """As head, head_type and head_label."""
    rows = graph.names.describe(ids)
    return [{f"{side}_{k}".removesuffix("_name"): v for k, v in row.items()} for row in rows]


def _add_odds(rows: list[dict[str, Any]], probabilities: np.ndarray) -> None:
    for row, probability in zip(rows, probabilities.tolist(), strict=True):
        row["probability"] = probability


def _misfit(graph: Graph, name: str, anchor: int, direction: int) -> UserError:
    side, relation = divmod(direction, graph.relations)
    kinds = np.array(graph.types)[graph.takes[relation + (1 - side) * graph.relations]]
    return UserError(
        f"{name!r} is of type {graph.types[graph.type_codes[anchor]]}, but the"
        f" {('heads', 'tails')[side]} of {graph.names.relations[relation]} are of type"
        f" {' or '.join(kinds)}; ask for the other side, or give --any-type"
    )
