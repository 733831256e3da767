"""Models and losses, in plain torch. Subclass `Model` or `Translation` to add a model."""

from distkge.models.algebra import Comparator
from distkge.models.base import Model
from distkge.models.bilinear import RESCAL, ComplEx, DistMult, TuckER
from distkge.models.distance import RotatE, TransD, TransE, TransH, Translation, TransR

__all__ = [
    "RESCAL",
    "Comparator",
    "ComplEx",
    "DistMult",
    "Model",
    "RotatE",
    "TransD",
    "TransE",
    "TransH",
    "TransR",
    "Translation",
    "TuckER",
]
