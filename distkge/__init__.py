"""A fast, distributed trainer of knowledge-graph embeddings."""

from distkge.api import compare, load, prepare, train, tune
from distkge.support.errors import Interrupted, TrainingError, UserError

__version__ = "0.2.0"
__all__ = [
    "Interrupted",
    "TrainingError",
    "UserError",
    "compare",
    "load",
    "prepare",
    "train",
    "tune",
]
