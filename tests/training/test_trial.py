"""The trial that settles the regularisation."""

import numpy as np
import pytest
from graphs import QUICK

import distkge
from distkge.data.synthetic import generate
from distkge.models import ComplEx
from distkge.training import trial
from distkge.training.defaults import choose, edge_cost

SMALL = {"dim": 200, "epochs": 25, "device": "cpu", "threads": 1, "eval_every": 0}


def test_the_top_of_a_parabola():
    logs = np.log(trial.WEIGHTS)
    assert trial.best_weight(list(-((logs - np.log(0.025)) ** 2))) == 0.025
    assert (trial.best_weight([1, 2, 3, 4]), trial.best_weight([4, 3, 2, 1])) == (0.1, 0.006)


def test_it_is_printed_stored_and_the_same_on_two_workers(tmp_path, capfd):
    runs = [distkge.train("demo", tmp_path / str(n), **SMALL, workers=n) for n in (1, 2)]
    one, two = (run.stored.manifest["trial"] for run in runs)
    assert one == two and len(set(one["mrr"])) == 4
    assert runs[0].options.regularization == one["regularization"] == trial.best_weight(one["mrr"])
    assert capfd.readouterr().err.count(f"; taking {one['regularization']:g}") == 2
    resumed = distkge.train("demo", tmp_path / "1", epochs=26)
    assert "trial" not in capfd.readouterr().err and resumed.stored.manifest["trial"] == one


def test_a_given_weight_or_a_short_run_has_none(graph, tmp_path):
    for name, given in {
        "short": QUICK,
        "given": {**SMALL, "epochs": 100, "regularization": 0.02},
    }.items():
        assert not distkge.train(graph, tmp_path / name, **given).stored.manifest["trial"]


@pytest.mark.parametrize(
    "shape", [(135, 5216), (15_000, 272_000), (268_000, 2 * 10**6), (86 * 10**6, 3 * 10**8)]
)
@pytest.mark.parametrize("given", [{}, {"dim": 64}, {"dim": 2000, "epochs": 3}])
def test_it_costs_under_a_third_of_the_run(shape, given):
    class Sizes:
        entities, relations, weighted, sizes = (
            shape[0],
            20,
            False,
            {"train": shape[1], "valid": 1000},
        )

    options = choose(given, ComplEx, Sizes)
    plan = trial.Trial.afforded(options, ComplEx, Sizes)
    assert plan or given
    if plan:
        cost = 4 * plan.epochs * plan.share * edge_cost(plan.dim, 64)
        assert cost < options.epochs * edge_cost(options.dim, options.negatives) / 3
        assert plan.share * shape[1] <= trial.MOST_EDGES


def test_a_part_of_a_graph_keeps_the_degrees_of_its_rare_entities(tmp_path):
    whole = generate(tmp_path / "whole", 20_000, 3, 100_000)
    part = trial.part_of(whole, trial._at_random(whole, 0.25), str(tmp_path / "part"))
    assert sum(part.sizes.values()) == pytest.approx(25_000, rel=0.1) and part.sizes["valid"] > 500
