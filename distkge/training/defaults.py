"""Chooses every option that the user left open, from the model, the loss and the graph's shape.

The rules were tuned on the validation splits of graphs of several densities. They look at counts
alone, so the same command makes the same choices on any machine and any number of workers.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from distkge.data.dataset import Dataset
from distkge.data.weights import mean_weight
from distkge.models import Comparator, Model
from distkge.models.registry import model_name
from distkge.optim import OPTIMIZERS
from distkge.options import TrainOptions
from distkge.support.declare import build

WORK = 2.9e12  # of a run of ComplEx or DistMult, in `edge_cost`: a few minutes on two cores
STEPS = 6000  # of any other run, within the limits on epochs
MOST_MASKED_EDGES = 5_000_000  # beyond this, a negative is seldom a known edge
MANY_ENTITIES = 30_000  # among fewer, uniform negatives are hard enough to be worth more
DENSE = 50  # edges for each entity
WITH_OWN = ("softmax", "logistic", "self-adversarial", "margin")  # losses that weigh negatives
VALIDATION_SHARE = 0.05  # of training's arithmetic


def choose(given: Mapping[str, Any], kind: type[Model], dataset: Dataset) -> TrainOptions:
    """Each rule sees the choices before it, and never overrides one."""
    values = {**given, "model": model_name(kind)}
    is_distance = kind.comparators[0] != Comparator.DOT
    family = _distance if is_distance else _bilinear
    values.setdefault("loss", "self-adversarial" if is_distance else "softmax")
    if "weight_unit" not in values:
        values["weight_unit"] = mean_weight(dataset)
    for rule in _sizes, _batches, family, _rates, _validation:
        values = {**rule(values, kind, dataset), **values}
    return build(TrainOptions, values)


def _power_of_two(near: float, least: int, most: int) -> int:
    return min(most, max(least, 1 << round(math.log2(max(1, near)))))


def rounded(value: float) -> float:
    return float(f"{value:.2g}")


def edge_cost(dim: int, negatives: int) -> int:
    """The time to train an edge, in no particular unit."""
    return (dim + 16) * (negatives + 128)


def is_light(values: dict[str, Any], kind: type[Model]) -> bool:
    """Whether the step is a few matrix products, so that wide rows and many epochs are cheap."""
    return (
        kind.comparators[0] == Comparator.DOT
        and not kind.is_tiled()
        and values["loss"] == "softmax"
    )


def _usual_size(values: dict[str, Any], kind: type[Model], dataset: Dataset) -> tuple[int, int]:
    """The dim and the negatives."""
    edges, entities = dataset.sizes["train"], dataset.entities
    if not is_light(values, kind):
        negatives = _power_of_two(2.3 * entities**0.5, 128, 1024)
        negatives //= 1 if values["loss"] == "softmax" else 2
        dim = kind.default_dim or (128 if kind.has_matrices else 200)
        return dim, 32 if kind.defines("transform") else negatives  # each tile transforms them
    # As wide as the edges can pin down, while an epoch stays short and the table small.
    width = min(edges / 50, 8e8 / edges, (5e7 if edges < 5 * entities else 1.1e8) / entities)
    dim = kind.default_dim or 200 * min(5, max(1, round(width / 200)))
    # Where many edges join few entities, more negatives gain more than more epochs do.
    is_worth = entities <= MANY_ENTITIES or 25 * edges * edge_cost(dim, 256) < WORK
    return dim, 256 if entities > 1000 and is_worth else 128


def _sizes(values: dict[str, Any], kind: type[Model], dataset: Dataset) -> dict[str, Any]:
    dim, negatives = _usual_size(values, kind, dataset)
    # These models keep their accuracy in larger batches, with Adagrad.
    is_adagrad = is_light(values, kind) and "adagrad" in values.get("optimizer", "adagrad")
    return {
        "dim": dim,
        "reciprocal": True,
        "negatives": negatives,
        "batch_size": _power_of_two(
            (6 if is_adagrad else 2) * dataset.sizes["train"] ** 0.5, 128, 1 << 17
        ),
        "correction": True,
        "dropout": 0.0,
        "relation_prediction": 0.0,
    }


def _batches(values: dict[str, Any], kind: type[Model], dataset: Dataset) -> dict[str, Any]:
    batch, negatives, edges = values["batch_size"], values["negatives"], dataset.sizes["train"]
    # A batch should mix many relations, and a relation should fill its tiles.
    tile = _power_of_two(min(batch / 64, edges / dataset.relations / 8), kind.least_tile, 256)
    epochs = min(100, max(10, round(STEPS * batch / edges)))
    if is_light(values, kind):
        affordable = round(WORK / edges / edge_cost(*_usual_size(values, kind, dataset)))
        epochs = min(100 if edges < 20_000 else 60, max(10, affordable))
    is_sampled = (
        negatives != "all" and values["loss"] in WITH_OWN and values.get("optimizer") != "sgd"
    )
    has_many = dataset.entities > MANY_ENTITIES
    # A small, dense graph does better with uniform negatives alone.
    is_dense = edges >= DENSE * dataset.entities
    has_own = is_sampled and (has_many or (kind.comparators[0] == Comparator.DOT and not is_dense))
    # On a sparse graph most entities are seldom an answer, and only a uniform draw finds them.
    own = 0.5 if edges < 5 * dataset.entities else 0.875
    if has_own and not has_many and negatives <= 512:  # or else an eighth of them is enough
        own = min(own, 0.625)
    return {
        "chunk_size": batch if negatives == "all" else max(64, negatives),
        "own_negatives": own * has_own,
        "anchor_negative": is_sampled,
        "tile_size": tile if kind.is_tiled() else 1,
        "epochs": max(1, epochs // 3) if "init_from" in values else epochs,
    }


def _bilinear(values: dict[str, Any], kind: type[Model], dataset: Dataset) -> dict[str, Any]:
    # A guess, for runs too short for a trial. The sparser the adjacency matrix, the less an
    # entity's edges pin its embedding down.
    filled = dataset.sizes["train"] / dataset.entities**2
    weight = float(np.interp(math.log10(filled), [-4, -3, -1], [0.1, 0.05, 0.01]))
    if is_light(values, kind) and dataset.sizes["train"] >= 5 * dataset.entities:
        weight = min(weight, 0.04 if filled > 1e-4 else 0.03)
    # The margin loss is a sum over the negatives, where the others are means.
    negatives = values["negatives"] if isinstance(values["negatives"], int) else 1
    share = {"margin": negatives, "logistic": 0.5, "reconstruction": 0.1}.get(values["loss"], 1)
    scale = 0.05 if kind.has_matrices else 0.001
    if values.get("optimizer") == "sgd":  # it stalls near zero, where a strong penalty holds it
        scale = rounded(1.1 / values["dim"] ** 0.5) if kind.has_matrices else 0.2
        share /= 5
    return {
        "optimizer": "adagrad",
        "init_scale": scale,
        "margin": 1.0 if values["loss"] == "margin" else 0.0,
        "regularizer": "dura" if kind.has_matrices else "n3",
        "regularization": rounded(weight * share * kind.regularization_share),
        "mask": _mask(values, dataset),
    }


def _distance(values: dict[str, Any], kind: type[Model], dataset: Dataset) -> dict[str, Any]:
    # Reconstruction wants all non-edges equally far apart, which L1 leaves more room for.
    roomy = values["loss"] == "reconstruction" and Comparator.L1 in kind.comparators
    comparator = values.get("distance", "l1" if roomy else kind.comparators[0].value)
    margin = values.get("margin", {"margin": 3.0, "reconstruction": 2.0}.get(values["loss"], 9.0))
    # Random entities start about one margin apart.
    width = values["dim"] // (2 if kind.has_halves and not kind.is_complex else 1)
    spread = {"l1": 1.4 * width, "l2": (3 * width) ** 0.5}.get(comparator, 0.9 * width)
    reach = margin if margin > 0 and values["loss"] != "margin" else 9.0
    return {
        "optimizer": "adam" if values["loss"] in ("margin", "reconstruction") else "adagrad",
        "distance": comparator,
        "margin": margin,
        "init_scale": rounded(reach / spread),
        "regularizer": "l2",
        "regularization": 0.0,
        "mask": _mask(values, dataset),
    }


def _mask(values: dict[str, Any], dataset: Dataset) -> str:
    useful = values["loss"] not in ("softmax", "reconstruction")
    return "known" if useful and dataset.sizes["train"] <= MOST_MASKED_EDGES else "target"


def _rates(values: dict[str, Any], kind: type[Model], dataset: Dataset) -> dict[str, Any]:
    optimizer, scale = values["optimizer"], values["init_scale"]
    if optimizer == "sgd":
        usual, ratio = _sgd_rate(values, kind, dataset)
    elif kind.comparators[0] == Comparator.DOT:
        usual, ratio = OPTIMIZERS[optimizer].dot_lr, 1
        if optimizer == "adagrad" and values["own_negatives"] and is_light(values, kind):
            usual = 0.5
    else:  # the step goes with the size of the values
        usual, ratio = scale * OPTIMIZERS[optimizer].distance_lr, 1
        if optimizer == "adagrad":  # rare entities need its high rate, and relations do not
            ratio = 0.3
    lr = values.get("lr", rounded(usual * kind.lr_share))
    ratio *= 0.4 / scale if kind.has_angles else kind.relation_lr_share  # angles are near 1
    relation_lr = lr if ratio == 1 else rounded(lr * ratio)
    return {"lr": lr, "relation_lr": relation_lr, "lr_decay": "linear"}


def _sgd_rate(values: dict[str, Any], kind: type[Model], dataset: Dataset) -> tuple[float, float]:
    """The entities' rate, and the relations' ratio to it.

    A row's step goes with its share of a batch's edges, so the busiest row sets the limit. By
    chance, a batch has several more of its edges.
    """
    pieces = dataset.entity_rows(range(dataset.entities), ["degree"])
    busiest = (
        max(piece["degree"].to_numpy().max() for piece in pieces),
        dataset.relation_rows["edges"].to_numpy().max(),
    )
    entity, relation = (int(n) / dataset.sizes["train"] + 8 / values["batch_size"] for n in busiest)
    step, is_distance = 2.0, kind.comparators[0] != Comparator.DOT
    is_l2 = is_distance and values["distance"] == "l2"  # its gradient has a length of 1
    if values["loss"] == "reconstruction":  # a sum of squares, over many cells for each edge
        cells = dataset.entities**2 * dataset.relations / dataset.sizes["train"]
        step = (8 if not is_distance else 1 if is_l2 else 1 / values["dim"]) / cells
    elif is_distance:
        step = 8 * values["init_scale"] * (values["dim"] ** 0.5 if is_l2 else 1)
    if values["loss"] == "margin":  # a sum over the negatives
        step /= dataset.entities if values["negatives"] == "all" else values["negatives"]
    if kind.has_matrices or kind.defines("transform"):  # more factors, which feed each other
        step *= kind.sgd_lr_share / 2
    return step / entity, 2 * entity / relation


def _validation(values: dict[str, Any], kind: type[Model], dataset: Dataset) -> dict[str, Any]:
    """A ranked triple costs a score for each entity; an edge three for each negative."""
    negatives = dataset.entities if values["negatives"] == "all" else values["negatives"]
    affordable = VALIDATION_SHARE * 3 * dataset.sizes["train"] * negatives / dataset.entities
    triples = values.get("valid_triples", int(min(5000, max(1000, 3 * affordable))))
    every = math.ceil(min(triples, dataset.sizes["valid"]) / affordable)
    return {
        "valid_triples": triples,
        "eval_every": max(1, every, values["epochs"] // 10),
        "patience": 4 if values["lr_decay"] == "none" else 0,  # a falling rate gains to the end
    }
