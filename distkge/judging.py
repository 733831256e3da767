"""The methods of a run that measure it against held-out triples."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from distkge.data.answers import both_ways
from distkge.importing.options import ImportOptions
from distkge.inference import evaluation, held_out, prediction, protocols
from distkge.inference.classification import Calibration, Judged, classify
from distkge.inference.loaded import Loaded
from distkge.inference.names import Names
from distkge.inference.ranking import as_records, scores_of, triples_to_rank
from distkge.inference.triples import read_triples, triple_ids
from distkge.opened import Opened
from distkge.outputs.listing import write_table
from distkge.support.console import say
from distkge.support.errors import UserError
from distkge.support.storage import PathLike

MOST_CALIBRATED = 100_000  # validation triples


def to_rank(
    opened: Opened, split: str | None, triples: Any, limit: int | None, reading: ImportOptions
) -> tuple[np.ndarray, dict[str, Any]]:
    """A split's triples or the given ones, as ids, and what to say of them."""
    if triples is None:
        ranked, left_out = triples_to_rank(opened.stored, split or "test", limit)
        notes = {"split": split or "test"} | ({"left_out": left_out} if left_out else {})
    else:
        columns = read_triples(triples, reading, opened.dataset, truth=True)
        ids = triple_ids(columns, opened.graph.names, required=False)
        known = ids[(ids >= 0).all(1)]
        ranked = np.random.default_rng(0).permutation(np.unique(known, axis=0))[:limit]
        notes = {"split": "given triples", "unknown": len(ids) - len(known)}
    if not len(ranked):
        raise UserError(
            f"this run has no {split or 'test'} triples to rank"
            if triples is None
            else "none of these triples has names that the run knows"
        )
    return ranked, notes


def ranking(
    opened: Opened,
    loaded: Loaded,
    triples: np.ndarray,
    split: str | None,
    at: Sequence[int],
    by: Sequence[str],
    typed: bool,
    baseline: bool,
    out: PathLike | None,
) -> dict[str, Any]:
    graph, scorer = loaded.graph, loaded.scorer
    evaluation.check_breakdowns(by)
    queries, ranks = evaluation.ranked(graph, scorer, triples, typed)
    found = evaluation.evaluate(graph, queries, ranks, by, typed, baseline)
    if out and scorer.group.rank == 0:
        write_table(_rank_table(graph.names, triples, ranks), out)
        say(f"wrote {len(triples):,} rows to {out}")
    if at:
        found |= protocols.recommendation(graph, scorer, triples, split, at, opened.stored.left_out)
    return found


def rank_table(loaded: Loaded, triples: np.ndarray, typed: bool) -> pa.Table:
    _, ranks = evaluation.ranked(loaded.graph, loaded.scorer, triples, typed)
    return _rank_table(loaded.graph.names, triples, ranks)


def _rank_table(names: Names, triples: np.ndarray, ranks: np.ndarray) -> pa.Table:
    tails, heads = ranks
    columns = {"head": names.entities(triples[:, 0])}
    columns |= {"relation": pa.array(names.relations).take(triples[:, 1])}
    return pa.table(
        columns | {"tail": names.entities(triples[:, 2]), "tail_rank": tails, "head_rank": heads}
    )


def among_candidates(opened: Opened, loaded: Loaded, source: Any, split: str) -> dict[str, Any]:
    sides, left_out = defaultdict(list), Counter[int]()
    trained = as_records(both_ways(opened.stored.left_out, loaded.graph.relations))
    for side, (queries, lists) in held_out.given_candidates(loaded.graph, source, split):
        is_new = ~np.isin(as_records(queries), trained)
        left_out[side] += int((~is_new).sum())
        sides[side].append(protocols.ranks_among(loaded.scorer, queries[is_new], lists[is_new]))
    ranks = [np.concatenate(pieces) for pieces in sides.values()]
    if not sum(map(len, ranks)):
        raise UserError(
            "every list of candidates is empty" + ", or was trained on" * any(left_out.values())
        )
    found = scores_of(np.stack(ranks) if len({*map(len, ranks)}) == 1 else np.concatenate(ranks))
    found |= {"left_out": max(left_out.values())} if any(left_out.values()) else {}
    return found | {"candidates": "as given", "filter": "none"}


def classification(
    opened: Opened, loaded: Loaded, source: Any, reading: ImportOptions
) -> dict[str, Any]:
    valid, test = (
        _judged(opened, loaded, source, split, reading, False) for split in ("valid", "test")
    )
    counts = {"true_triples": int(test.truth.sum()), "false_triples": int((~test.truth).sum())}
    return classify(valid, test, loaded.graph.relations) | counts


def calibration(opened: Opened, loaded: Loaded, source: Any, reading: ImportOptions) -> Calibration:
    """Fitted once for a model and a source of false triples, on scores by both directions."""
    if (key := str((source and (source, reading)) or None)) not in loaded.calibrations:
        source = source or held_out.has_false(loaded.graph, "valid")
        if not opened.dataset.sizes["valid"]:
            raise UserError("probabilities are fitted on validation triples, and this run has none")
        valid = _judged(opened, loaded, source, "valid", reading, True)
        kind = "false ones" if source else "made by changing one end"
        say(
            f"probabilities are fitted on {valid.truth.sum():,} valid triples,"
            f" and {(~valid.truth).sum():,} {kind}"
        )
        loaded.calibrations[key] = Calibration.of(valid, loaded.graph.relations)
    return loaded.calibrations[key]


def _judged(
    opened: Opened, loaded: Loaded, source: Any, split: str, reading: ImportOptions, both: bool
) -> Judged:
    graph = loaded.graph
    true, _ = to_rank(opened, split, None, MOST_CALIBRATED if both else None, reading)
    false = (
        held_out.false_triples(graph, source, split, reading)
        if source
        else held_out.corrupted(graph, true)
    )
    if not len(false):
        raise UserError("the validation split is too small to fit probabilities on")
    triples = np.concatenate([true, false])
    scores = prediction.score(loaded.scorer, triples, both)
    return Judged(triples[:, 1], scores, np.arange(len(triples)) < len(true))
