"""A fast, distributed trainer of knowledge-graph embeddings."""

from distkge.api import load, prepare, train
from distkge.errors import Interrupted, TrainingError, UserError

__all__ = ["Interrupted", "TrainingError", "UserError", "load", "prepare", "train"]
