"""What each optimizer is, apart from its update rule, which is `update_rows` of the kernels.

All are sparse: a step changes only the rows that its batch used, and their state. A row whose
gradients and state are all zero must not move: `--freeze` rests on that.
"""

import math
from typing import NamedTuple

ADAGRAD_EPSILON = 1e-10
ADAM_EPSILON = 1e-8
ADAM_BETAS = (0.9, 0.999)


class Optimizer(NamedTuple):
    per_value: int  # floats of state for each value of a row; Adam's moments lie side by side
    per_row: int  # and for the row as a whole
    dot_lr: float  # the default rate of a dot-product model
    distance_lr: float  # that of a distance model, as a multiple of its initial scale
    # A relation that fills fewer chunks in an epoch shares them, so as to take part in more steps.
    least_chunks: int
    for_relations: str = ""  # another optimizer for the relations, which can afford more state


OPTIMIZERS = {
    "adagrad": Optimizer(1, 0, 0.3, 4, 16),
    "row-adagrad": Optimizer(0, 1, 0.4, 2, 16, for_relations="adagrad"),
    "adam": Optimizer(2, 0, 0.005, 0.1, 256),
    "sgd": Optimizer(0, 0, 0, 0, 256),  # its rates follow from the graph's busiest rows
}


def state_width(optimizer: str, width: int) -> int:
    """The floats of state for a row of `width` values."""
    return OPTIMIZERS[optimizer].per_value * width + OPTIMIZERS[optimizer].per_row


def bias_correction(optimizer: str, updates: int) -> float:
    """What the rate is multiplied by in the step with this number, counted from 1."""
    first, second = (1 - beta**updates for beta in ADAM_BETAS)
    return math.sqrt(second) / first if optimizer == "adam" else 1
