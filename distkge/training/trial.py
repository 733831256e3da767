"""Settles the regularisation by a few small, short runs: no rule on counts suits every graph.

Each run is made by one worker alone, so the result does not depend on how many there are.
"""

import gc
import math
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from distkge.data.dataset import Dataset
from distkge.importing.options import ImportOptions
from distkge.importing.prepare import prepare
from distkge.inference.ranking import choosing, summarize
from distkge.models import Model
from distkge.options import JobOptions, TrainOptions
from distkge.parallel.budget import share
from distkge.parallel.group import Group
from distkge.parallel.hubs import degree_ranks
from distkge.support.console import say, silenced
from distkge.training.defaults import edge_cost, is_light, rounded
from distkge.training.runner import epochs
from distkge.training.unsaved import fresh_trainer

WEIGHTS = (0.006, 0.015, 0.04, 0.1)  # in about equal ratios. Above them a model can collapse.
DIM = NEGATIVES = 64  # the dim is larger where that is cheap
SHARE = 0.3  # of the run's own arithmetic, at most
LEAST_EPOCHS, MOST_EPOCHS = 3, 20
LEAST_PASSES, ENOUGH_PASSES = 100_000, 2_500_000  # a pass is one edge, trained once
LEAST_EDGES, MOST_EDGES, MOST_ENTITIES = 500_000, 2_500_000, 500_000  # of a part of a graph
TRIPLES = 1500
# The options that a trial takes from its run.
KEPT = (
    "reciprocal",
    "optimizer",
    "lr",
    "relation_lr",
    "init_scale",
    "regularizer",
    "dropout",
    "seed",
)


@dataclass(frozen=True)
class Trial:
    share: float  # of the graph
    epochs: int
    dim: int

    @classmethod
    def afforded(cls, options: TrainOptions, kind: type[Model], dataset: Dataset) -> "Trial | None":
        """None for a run that it would not serve, or that is too short to pay for it."""
        if not is_light(vars(options), kind) or options.optimizer == "sgd":
            return None
        edges, entities = dataset.sizes["train"], dataset.entities
        negatives = options.negatives if isinstance(options.negatives, int) else entities
        ratio = edge_cost(options.dim, negatives) / edge_cost(min(DIM, options.dim), NEGATIVES)
        passes = SHARE * ratio * options.epochs * edges / len(WEIGHTS)
        affordable = passes / LEAST_EPOCHS
        if (
            options.epochs < LEAST_EPOCHS
            or passes < LEAST_PASSES
            or affordable < min(edges, LEAST_EDGES)
        ):
            return None
        share = min(1, min(affordable, MOST_EDGES) / edges, MOST_ENTITIES / entities)
        enough = min(passes, ENOUGH_PASSES) / (share * edges)  # epochs, at the least dim
        count = int(min(max(LEAST_EPOCHS, enough), MOST_EPOCHS, options.epochs))
        spare = max(1, enough / count) * edge_cost(DIM, NEGATIVES)
        dims = range(DIM, options.dim + 1, 16)
        dim = max((x for x in dims if edge_cost(x, NEGATIVES) <= spare), default=options.dim)
        return cls(share, count, dim)

    def run(
        self,
        dataset: Dataset,
        kind: type[Model],
        options: TrainOptions,
        job: JobOptions,
        group: Group,
    ) -> dict[str, Any]:
        """Collective. Returns each weight's validation `mrr`, and the `regularization` to use."""
        mine, memory = WEIGHTS[group.rank :: group.size], share(job.memory, group)
        say(f"trying {len(WEIGHTS)} regularization weights; a first run also compiles its kernels")
        with (
            group.sharing_errors(),
            silenced(),
            tempfile.TemporaryDirectory(prefix="distkge-") as folder,
        ):
            if mine and (self.share < 1 or dataset.sizes["valid"] < TRIPLES // 5):
                dataset = part_of(dataset, _at_random(dataset, self.share), folder)
            alone = JobOptions(
                memory=memory,
                scratch=job.scratch,
                plain=job.plain,
                products=job.products,
                compile=False,
            )
            given = {name: getattr(options, name) for name in KEPT}
            given |= {"dim": self.dim, "negatives": NEGATIVES, "epochs": self.epochs}
            given |= {"valid_triples": TRIPLES}
            found = [
                (x, _score(dataset, kind, {**given, "regularization": x}, alone, group.device))
                for x in mine
            ]
        scores = dict(sorted(pair for pairs in group.gather(found) for pair in pairs))
        chosen = (
            best_weight(list(scores.values())) if any(scores.values()) else options.regularization
        )
        listed = ", ".join(f"{weight:g}: {mrr:.3f}" for weight, mrr in scores.items())
        say(
            f"trial of {self.epochs} epochs at dim {self.dim} on {self.share:.0%} of the graph,"
            f" MRR by regularization {listed}; taking {chosen:g}"
        )
        return {
            **asdict(self),
            "weights": WEIGHTS,
            "mrr": list(scores.values()),
            "regularization": chosen,
        }


def _score(
    dataset: Dataset,
    kind: type[Model],
    given: dict[str, Any],
    job: JobOptions,
    device: torch.device,
) -> float:
    """The validation MRR of one run, on this worker alone."""
    if not dataset.sizes["valid"]:
        return 0.0
    gc.collect()  # the last one's tables make way
    with fresh_trainer(dataset, kind, given, job, Group(device)) as trainer:
        list(epochs(trainer))
        return summarize(choosing(dataset, TRIPLES).ranks(trainer.scorer))["mrr"]


def best_weight(scores: list[float]) -> float:
    """The top of a parabola through the best score and its neighbours, by the weights' logs."""
    at = int(np.argmax(scores))
    if at in (0, len(scores) - 1):
        return WEIGHTS[at]
    curve, slope, _ = np.polyfit(np.log(WEIGHTS[at - 1 : at + 2]), scores[at - 1 : at + 2], 2)
    return rounded(math.exp(-slope / (2 * curve)))


def _at_random(dataset: Dataset, share: float) -> np.ndarray:
    """Those entities keep their edges, so they are as well pinned down as in the whole graph."""
    return np.random.default_rng(0).random(dataset.entities, np.float32) < share


def rarer_ends(dataset: Dataset) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The train edges, a cell at a time, each with its end of lower degree."""
    ranks = degree_ranks(dataset)
    for triples in dataset.stream("train"):
        heads, _, tails = triples.T
        yield triples, np.where(ranks[heads] > ranks[tails], triples[:, 0], triples[:, 2])


def part_of(dataset: Dataset, is_chosen: np.ndarray, folder: str) -> Dataset:
    """The train edges whose rarer end is a chosen entity, with a new hold-out."""
    kept = np.concatenate([triples[is_chosen[ends]] for triples, ends in rarer_ends(dataset)])
    table = pa.table(list(kept.T), names=["head", "relation", "tail"])
    targets = np.intersect1d(dataset.manifest["target_relations"], kept[:, 1]).astype(int)
    scored = np.isin(kept[:, 1], targets).sum() if len(targets) else len(kept)
    holdout = min(0.1, 2 * TRIPLES / max(1, int(scored)))
    return prepare(
        table, folder, ImportOptions(holdout=holdout, target_relation=(*map(str, targets),))
    )
