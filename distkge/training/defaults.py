"""Chooses every option that the user left open, from the model, the loss and the graph's shape."""

from collections.abc import Mapping
from typing import Any

from distkge.data.dataset import Dataset
from distkge.declare import build
from distkge.models import Model
from distkge.models.registry import model_name
from distkge.options import TrainOptions

VALIDATION_SHARE = 0.15  # of training's arithmetic


def choose(given: Mapping[str, Any], kind: type[Model], dataset: Dataset) -> TrainOptions:
    values = {**given, "model": model_name(kind)}
    edges = dataset.sizes["train"]
    default = values.setdefault
    default("loss", "softmax")
    default("dim", 200)
    default("reciprocal", True)
    default("init_scale", 0.001)
    default("margin", 0.0)
    default("correction", True)
    default("regularizer", "n3")
    default("regularization", 0.05)
    default("dropout", 0.0)
    default("relation_prediction", 0.0)
    default("negatives", 256)
    default("chunk_size", 256)
    default("tile_size", 32 if kind.is_tiled() else 1)
    default("mask", "target")
    default("epochs", 20)
    default("batch_size", 1024)
    default("optimizer", "adagrad")
    default("lr", 0.1)
    default("relation_lr", values["lr"])
    default("lr_decay", "none")
    default("eval_every", 3)
    default("valid_triples", 3000)
    default("patience", 3)
    return build(TrainOptions, values)
