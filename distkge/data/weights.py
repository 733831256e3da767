"""The scale of a graph's edge weights. Training divides by it, so that only ratios matter."""

import math

import numpy as np

from distkge.data.dataset import Dataset
from distkge.support.errors import UserError

MOST_SPREAD = 1e5  # of the mean weight over the typical one


def mean_weight(dataset: Dataset) -> float:
    """Refuses weights that would leave the typical edge with no effect."""
    if not dataset.weighted:
        return 1.0
    total, logs, count, largest = 0.0, 0.0, 0, 0.0
    for edges in map(dataset.read, dataset.cells("train")):
        assert edges.weights is not None
        weights = edges.weights[edges.weights > 0].astype(np.float64)
        total, logs = total + weights.sum(), logs + np.log(weights).sum()
        count, largest = count + len(weights), weights.max(initial=largest)
    if not count:
        raise UserError("every train edge has a weight of 0; choose another --weight-column")
    typical = math.exp(logs / count)
    if not total / count < MOST_SPREAD * typical:
        raise UserError(
            f"the largest edge weight is {largest:.3g} and a typical one {typical:.3g}, so nothing"
            " would be learnt from most edges; cap the weights, or take their logarithm"
        )
    return float(total / dataset.sizes["train"])
