"""Telling true triples from false ones: by a threshold for each relation, or by a probability."""

from dataclasses import dataclass

import numpy as np

RIDGE = 1.0  # pulls a relation's own offset and slope towards those of all relations
FITTING_STEPS = 100


@dataclass(frozen=True)
class Judged:
    """Triples that are known to be true or false."""

    relations: np.ndarray
    scores: np.ndarray
    truth: np.ndarray  # bool


def classify(valid: Judged, test: Judged, relations: int) -> dict[str, float]:
    """A relation that validation lacks takes the threshold that suits all relations."""
    thresholds = np.full(relations, _threshold(valid.scores, valid.truth))
    order = np.argsort(valid.relations, kind="stable")
    for own in np.split(order, np.flatnonzero(np.diff(valid.relations[order])) + 1):
        thresholds[valid.relations[own[0]]] = _threshold(valid.scores[own], valid.truth[own])
    said = test.scores > thresholds[test.relations]
    _, true, false = _curve(test.scores, test.truth)
    return {
        "accuracy": float((said == test.truth).mean()),
        "f1": float(2 * (said & test.truth).sum() / (said.sum() + true[-1])),
        "auc": float(np.trapezoid(true, false) / (true[-1] * false[-1])),
        "average_precision": float(np.diff(true) @ (true[1:] / (true + false)[1:]) / true[-1]),
    }


def _curve(scores: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct scores, falling; and the true and false triples above each, and then in all."""
    levels, places = np.unique(-scores.astype(float), return_inverse=True)
    true, false = (np.append(0, np.bincount(places, x).cumsum()) for x in (truth, ~truth))
    return -levels, true, false


def _threshold(scores: np.ndarray, truth: np.ndarray) -> float:
    """Midway between two scores, where the fewest mistakes are made."""
    levels, true, false = _curve(scores, truth)
    middles = np.concatenate([[np.inf], (levels[1:] + levels[:-1]) / 2, [-np.inf]])
    best = np.flatnonzero(true - false == (true - false).max())
    return float(middles[best[len(best) // 2]])


@dataclass(frozen=True)
class Calibration:
    """Platt's scaling: the log odds are a line in the score, with a line for each relation."""

    lines: np.ndarray  # [relations, 2]: slope and offset, for as many true triples as false

    @classmethod
    def of(cls, valid: Judged, relations: int) -> "Calibration":
        centre, scale = float(valid.scores.mean()), float(valid.scores.std()) or 1
        inputs = np.stack([(valid.scores - centre) / scale, np.ones(len(valid.scores))], 1)
        weights = 0.5 / np.where(valid.truth, valid.truth.mean(), 1 - valid.truth.mean())
        shared = _fit(
            inputs, valid.truth, weights, np.zeros_like(valid.relations), np.zeros((1, 2))
        )
        slopes, offsets = _fit(
            inputs, valid.truth, weights, valid.relations, shared.repeat(relations, 0)
        ).T
        return cls(np.stack([slopes / scale, offsets - slopes * centre / scale], 1))

    def probabilities(
        self, relations: np.ndarray, scores: np.ndarray, base_rate: float
    ) -> np.ndarray:
        """`base_rate` is the share of true ones among such triples as are asked about."""
        slopes, offsets = self.lines[relations].T
        return _sigmoid(slopes * scores + offsets + np.log(base_rate / (1 - base_rate)))


def _fit(
    inputs: np.ndarray,
    truth: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray,
    prior: np.ndarray,
) -> np.ndarray:
    """A logistic regression for each group, by steps under the bound on its curvature."""
    bound, lines = np.tile(RIDGE * np.eye(2), (len(prior), 1, 1)), prior.copy()
    np.add.at(bound, groups, np.einsum("n,ni,nj->nij", weights / 4, inputs, inputs))
    inverse = np.linalg.inv(bound)
    for _ in range(FITTING_STEPS):
        errors = weights * (_sigmoid((inputs * lines[groups]).sum(1)) - truth)
        sums = np.stack([np.bincount(groups, errors * x, len(prior)) for x in inputs.T], 1)
        lines -= np.einsum("gij,gj->gi", inverse, sums + RIDGE * (lines - prior))
    return lines


def _sigmoid(values: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(values / 2)) / 2
