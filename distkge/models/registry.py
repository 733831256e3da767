"""Finds a model's class: by name, or in a file that the user names."""

import os
import runpy

import torch

from distkge import models
from distkge.catalog import MODELS
from distkge.models.base import Model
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
        path, _, name = model.rpartition(":")
        if not path:
            hint = suggestion(model.lower(), list(MODELS)) or f"; take one of {', '.join(MODELS)}"
            raise UserError(f"there is no model {model!r}{hint} (your own is FILE.py:CLASS)")
        if not os.path.isfile(path):
            raise UserError(f"--model {model}: there is no file {path}")
        found = _run_file(path).get(name)
    if not (isinstance(found, type) and issubclass(found, Model) and found.defines("query")):
        raise UserError(f"--model {model} is not a subclass of distkge.models.Model with a query")
    return found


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
    with torch.random.fork_rng([]), torch.enable_grad():
        state = torch.get_rng_state()
        model = kind(options.dim, options.distance, options.margin)
        is_random = not torch.equal(state, torch.get_rng_state())
        if kind not in BUILT_IN.values() and (is_random or _has_weights(model)):
            raise UserError(
                f"{kind.__name__} has weights of its own, which would be neither trained nor"
                " saved; keep them in the relations' rows, with a larger relation_width"
            )
    return model


def _has_weights(model: Model) -> bool:
    """Whether it holds a trainable tensor, or its scores depend on one."""
    held = vars(model).values()
    if any(isinstance(x, torch.nn.Module) and x.state_dict() for x in held):
        return True
    rows = [torch.ones(1, n, dtype=torch.float32) for n in (model.dim, model.relation_width)]
    return model.query(*rows).requires_grad or model.transform(*rows).requires_grad
