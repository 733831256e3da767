"""The pattern table, shown by training the bare formulas on planted graphs."""

from itertools import pairwise

import numpy as np
import pytest
from graphs import write_tsv

import distkge

COUNT = 240
BARE = {
    "reciprocal": False,
    "dim": 64,
    "epochs": 60,
    "eval_every": 0,
    "threads": 1,
    "device": "cpu",
}


def planted():
    """For each pattern: the edges to train on, and those that follow from them."""
    random = np.random.default_rng(0)

    def edges(relation, heads, tails):
        return [(f"e{h}", relation, f"e{t}") for h, t in zip(heads, tails, strict=True)]

    x, y, z = random.permutation(3 * COUNT).reshape(3, COUNT)
    rules = {
        "symmetry": (edges("twin", x, y), edges("twin", y, x)),
        "antisymmetry": ([], edges("above", x, y)),
        "inversion": (edges("parent", x, y), edges("child", y, x)),
        "composition": (edges("first", x, y) + edges("second", y, z), edges("both", x, z)),
    }
    held = COUNT // 6
    return {name: (given + follow[held:], follow[:held]) for name, (given, follow) in rules.items()}


def train(tmp_path, pattern, model):
    edges, held_out = planted()[pattern]
    write_tsv(tmp_path / "data/train.tsv", edges)
    write_tsv(tmp_path / "data/test.tsv", held_out)
    return distkge.train(tmp_path / "data", tmp_path / "run", model=model, **BARE), edges


def direction_is_known(run, edges):
    """The share of edges that score clearly above their reverse."""
    return np.mean(run.score(edges) - run.score([edge[::-1] for edge in edges]) > 1)


def from_zero(angles):
    return np.median(np.abs(np.angle(np.exp(1j * angles))))


def test_transe_fails_on_symmetry(tmp_path):
    # h + r = t and t + r = h force r = 0, and then every entity is its own best twin.
    run, _ = train(tmp_path, "symmetry", "transe")
    assert run.evaluate()["hits@1"] < 0.1


def test_distmult_fails_on_antisymmetry(tmp_path):
    run, edges = train(tmp_path, "antisymmetry", "distmult")
    unrelated = [(h, r, other[2]) for (h, r, _), other in pairwise(edges)]
    assert np.mean(run.score(edges) - run.score(edges[:1] + unrelated) > 1) > 0.95  # it has learnt
    assert direction_is_known(run, edges) == 0


def test_rotate_learns_antisymmetry(tmp_path):
    assert direction_is_known(*train(tmp_path, "antisymmetry", "rotate")) > 0.95


@pytest.mark.parametrize(
    ("pattern", "signs"),
    [
        ("symmetry", {"twin": 2}),  # angles near 0 or π
        ("inversion", {"parent": 1, "child": 1}),  # opposite angles
        ("composition", {"first": 1, "second": 1, "both": -1}),  # angles that add up
    ],
)
def test_rotate_learns_the_pattern_in_its_angles(tmp_path, pattern, signs):
    run, _ = train(tmp_path, pattern, "rotate")
    angles = run.relation_embeddings(list(signs))
    assert run.evaluate()["mrr"] > 0.9
    assert from_zero(np.array(list(signs.values())) @ angles) < 0.3  # 1.57 by chance
    assert np.abs(np.angle(np.exp(1j * angles))).mean() > 0.5  # and not because all are zero
