"""RUN/results.json: the final scores, beside their errors and a baseline, and what made them."""

import json
from typing import Any

import numpy as np

from distkge.inference.popularity import Popularity
from distkge.inference.ranking import Ranking, quick_test_size, scores_of, triples_to_rank
from distkge.inference.scoring import Scorer
from distkge.models import Model
from distkge.options import JobOptions
from distkge.parallel.group import Group
from distkge.store.run import RESULTS, RunFolder
from distkge.support.console import say
from distkge.support.versions import versions

MOST_COUNTED = 20_000_000  # edges, for the baseline; a larger graph is thinned
LEAST_TRIPLES = 200  # of a split whose score can be trusted


def write_results(
    run: RunFolder, model: Model, job: JobOptions, group: Group, workspace: int
) -> None:
    """Collective."""
    scores: dict[str, Any] = {"valid": None, "test": None}
    if run.options.eval_every:
        scores |= _scores(run, Scorer.of_run(run, model, job, group, workspace))
        _tell(run, scores)
    history = run.metrics()
    results = {
        **scores,
        "epoch": run.snapshot["epoch"],
        "epochs": len(history),
        "seconds": sum(line["seconds"] for line in history),
        "workers": group.size,
        "device": group.device.type,
        "graph": {**run.dataset.info(), "fingerprint": run.dataset.fingerprint},
        "options": run.manifest["options"],
        "trial": run.manifest.get("trial"),
        "versions": versions(),
    }
    group.on_rank_zero(lambda: (run.folder / RESULTS).write(json.dumps(results, indent=1).encode()))


def _scores(run: RunFolder, scorer: Scorer) -> dict[str, Any]:
    """Both splits share one pass over the table."""
    limits = {"valid": run.options.valid_triples, "test": quick_test_size(run.options, run.dataset)}
    triples = [triples_to_rank(run, split, limit)[0] for split, limit in limits.items()]
    if not sum(map(len, triples)):
        return {}
    ranking = Ranking(run.dataset, np.concatenate(triples))
    ranks = ranking.ranks(scorer)

    def summaries() -> dict[str, Any]:
        popular = Popularity(run.dataset, MOST_COUNTED).ranks(ranking)
        parts = slice(len(triples[0])), slice(len(triples[0]), None)
        return {
            split: scores_of(ranks[:, part], popular[:, part])
            for split, part in zip(limits, parts, strict=True)
            if ranks[:, part].size
        }

    return scorer.group.on_rank_zero(summaries)


def _tell(run: RunFolder, scores: dict[str, Any]) -> None:
    if test := scores["test"]:
        is_sample = test["triples"] == quick_test_size(run.options, run.dataset)
        which = f"{'a sample of ' * is_sample}{test['triples']:,} triples"
        text = "  ".join(f"{name} {test[name]:.4f}" for name in test["baseline"])
        say(f"test, {which}, model of epoch {run.snapshot['epoch']}: {text}")
    else:
        say("there are no test triples, and so no scores")
    for split, found in scores.items():
        if found and found["triples"] < LEAST_TRIPLES:
            say(
                f"Warning: {found['triples']} {split} triples are too few to trust; their MRR is"
                f" {found['mrr']:.2f} ± {2 * found['standard_error']['mrr']:.2f}"
            )
    found = scores["valid"] or scores["test"]
    if found and found["mrr"] - found["standard_error"]["mrr"] <= found["baseline"]["mrr"]:
        say(
            f"Warning: the model (MRR {found['mrr']:.3f}) is no better than ranking by popularity"
            f" ({found['baseline']['mrr']:.3f}); try more --epochs, or distkge tune"
        )
