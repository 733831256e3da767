"""Finds a model's class, or a loss: by name, or in a file that the user names."""

import copy
import os
import runpy
from collections.abc import Callable

import torch

from distkge import models
from distkge.catalog import MODELS
from distkge.models.base import Model
from distkge.models.losses import LOSSES, OwnLoss
from distkge.options import TrainOptions
from distkge.support.declare import suggestion
from distkge.support.errors import UserError

BUILT_IN: dict[str, type[Model]] = {
    name.lower(): getattr(models, name) for name in models.__all__ if name.lower() in MODELS
}
_loading: set[str] = set()


def find_model(model: str | type[Model]) -> type[Model]:
    """The class for a built-in name, for FILE.py:CLASS, or for a class."""
    found: object = model
    if isinstance(model, str):
        if model.lower() in BUILT_IN:
            return BUILT_IN[model.lower()]
        found = _in_file("model", model, list(MODELS))
    if not (isinstance(found, type) and issubclass(found, Model) and found.defines("query")):
        raise UserError(f"--model {model} is not a subclass of distkge.models.Model with a query")
    return found


def find_loss(loss: str | Callable) -> str:
    """A built-in name; or, for a function or FILE.py:NAME, a name that carries the function."""
    if isinstance(loss, str) and loss in LOSSES:
        return loss
    found = _in_file("loss", loss, list(LOSSES)) if isinstance(loss, str) else loss
    if not callable(found):
        raise UserError(f"--loss {loss} is not a function of the positive and negative scores")
    return OwnLoss.of(found)


def _in_file(what: str, text: str, built_in: list[str]) -> object:
    path, _, name = text.rpartition(":")
    if not path:
        hint = (
            suggestion(text.lower(), built_in) or f"; --{what} takes one of {', '.join(built_in)}"
        )
        raise UserError(f"there is no {what} {text!r}{hint} (your own is FILE.py:NAME)")
    if not os.path.isfile(path):
        raise UserError(f"--{what} {text}: there is no file {path}")
    return _run_file(path).get(name)


def _run_file(path: str) -> dict[str, object]:
    if path in _loading:
        raise UserError(
            f"workers import {path}, so put its training under `if __name__ == '__main__':`"
        )
    _loading.add(path)
    try:
        return runpy.run_path(path)
    finally:
        _loading.discard(path)


def model_name(model: type[Model]) -> str:
    """The name that a run stores. It holds no path, as opening a run executes no code."""
    name = model.__name__
    return name.lower() if model in BUILT_IN.values() else f"custom:{name}"


def build_model(kind: type[Model], options: TrainOptions) -> Model:
    """On the host. The first values of its parameters follow from the seed."""

    def build(seed: int) -> Model:
        with torch.random.fork_rng([]), torch.enable_grad():
            torch.default_generator.manual_seed(seed)
            return kind(options.dim, options.distance, options.margin).float()

    model = build(options.seed)
    if kind not in BUILT_IN.values() and _has_loose_weights(model, build(options.seed ^ 1)):
        raise UserError(
            f"{kind.__name__} uses weights that are not among its parameters and buffers, and would"
            " be neither trained nor saved; make them in __init__, as attributes or buffers"
        )
    return model


def _has_loose_weights(model: Model, twin: Model) -> bool:
    """Whether it scores otherwise than a twin with its state, or by another's trainable tensor."""
    twin.load_state_dict(model.state_dict())
    rows = [
        torch.linspace(0.1, 1, n, dtype=torch.float32)[None]
        for n in (model.dim, model.relation_width)
    ]
    with torch.enable_grad():
        pair = (copy.deepcopy(one).eval().requires_grad_(False) for one in (model, twin))
        ours, theirs = (torch.cat([x.query(*rows), x.transform(*rows)], -1) for x in pair)
    return ours.requires_grad or not ours.allclose(theirs, equal_nan=True)
