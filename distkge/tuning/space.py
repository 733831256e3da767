"""What a search may vary. An option has a list of choices, or low, high and perhaps log."""

import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from distkge.models import Comparator, Model
from distkge.options import TrainOptions
from distkge.recipes import read_config
from distkge.support.declare import flag, kinds, split_options
from distkge.support.errors import UserError
from distkge.training.defaults import is_light

Space = dict[str, Any]


def default_space(usual: TrainOptions, kind: type[Model], entities: int) -> Space:
    """Around the defaults, which it includes."""

    def around(value: float, factor: float) -> dict[str, Any]:
        return {"low": value / factor, "high": value * factor, "log": True}

    space: Space = {
        "lr": around(usual.lr, 2.5),
        "dim": sorted({usual.dim // 4 * 2 or 2, usual.dim, min(2000, 2 * usual.dim)}),
        "batch_size": [max(1, usual.batch_size // 2), usual.batch_size, 2 * usual.batch_size],
        "epochs": sorted({usual.epochs // 2 or 1, usual.epochs, 3 * usual.epochs // 2}),
    }
    if usual.regularization:
        space["regularization"] = around(usual.regularization, 3)
    if kind.comparators[0] == Comparator.DOT:
        space["dropout"] = [0.0, 0.05, 0.2]
    elif usual.margin > 0:
        space["margin"] = around(usual.margin, 2)
    if usual.loss == "self-adversarial":
        space["temperature"] = [0.5, 1.0, 2.0]
    if isinstance(usual.negatives, int):
        space["negatives"] = [
            usual.negatives,
            min(max(entities, usual.negatives + 1), 2 * usual.negatives),
        ]
    if is_light(vars(usual), kind) and usual.own_negatives:
        space["own_negatives"] = sorted({0.5, 0.75, usual.own_negatives})
    if kind.defines("relation_query") and usual.loss == "softmax":
        space["relation_prediction"] = [0.0, 0.1, 1.0]
    return space


def leads(space: Space, usual: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Single changes that most often pay. Each is tried in turn on the best options so far."""
    found: list[dict[str, Any]] = [{x: max(space[x])} for x in ("dim", "negatives") if x in space]
    scaled = [x for x in ("regularization", "lr") if x in space]
    return found + [{x: usual[x] * k} for x in scaled for k in (1.4, 0.7)]


def read_space(source: str | os.PathLike[str] | Mapping[str, Any]) -> Space:
    given = source if isinstance(source, Mapping) else read_config(source)
    space = {name.replace("-", "_"): values for name, values in given.items()}
    if not space or space.keys() & {"model", "init_from"}:
        raise UserError("--space needs one or more options, other than model and init-from")
    for name, values in space.items():
        is_range = isinstance(values, dict) and {"low", "high"} <= {*values} <= {
            "low",
            "high",
            "log",
        }
        if not is_range and not (isinstance(values, list) and values):
            raise UserError(
                f"--space: give {flag(name)[2:]} a list, or {{ low = 1, high = 9, log = true }}"
            )
        for value in (values["low"], values["high"]) if is_range else values:
            split_options({name: value}, TrainOptions)
    distributions(space)
    return space


def distributions(space: Space) -> dict[str, BaseDistribution]:
    whole = {one.name for one in fields(TrainOptions) if int in kinds(one)}

    def of(name: str, values: Any) -> BaseDistribution:
        if isinstance(values, list):
            return CategoricalDistribution(values)
        try:
            return (IntDistribution if name in whole else FloatDistribution)(**values)
        except ValueError as error:
            raise UserError(f"--space: {flag(name)[2:]}: {error}") from None

    return {name: of(name, values) for name, values in space.items()}


def within(space: Space, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the values that the space has."""
    return {
        name: values[name]
        for name, one in space.items()
        if (
            values[name] in one
            if isinstance(one, list)
            else values[name] is not None and one["low"] <= values[name] <= one["high"]
        )
    }
