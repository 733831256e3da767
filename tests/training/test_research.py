"""Models and losses of one's own, results, callbacks, comparisons and the search."""

import json
import tomllib

import numpy as np
import pytest
import torch
from graphs import QUICK, assert_same_model, cli, cli_json, flags, random_graph
from safetensors.torch import load_file

import distkge
from distkge import UserError
from distkge.data.dataset import Dataset
from distkge.models import DistMult
from distkge.parallel.launch import launch
from distkge.tuning import search


class Layered(DistMult):
    """It has parameters, buffers, and layers that act otherwise in training."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        layers = (
            torch.nn.BatchNorm1d(self.dim),
            torch.nn.Dropout(0.2),
            torch.nn.Linear(self.dim, self.dim),
        )
        self.layers = torch.nn.Sequential(*layers)

    def query(self, head, relation):
        return self.layers(head.reshape(-1, self.dim)).view_as(head) * relation


def hinge(positive, negatives):
    return (1 - positive[..., None] + negatives).relu().sum(-1)


def test_parameters_are_trained_resumed_warm_started_and_exported(graph, tmp_path):
    options = {**QUICK, "model": Layered, "lr_decay": "none", "eval_every": 2}
    straight = distkge.train(graph, tmp_path / "straight", **{**options, "epochs": 4})
    early = distkge.train(graph, tmp_path / "resumed", **options).stored.parameters()
    resumed = distkge.train(graph, tmp_path / "resumed", **{**options, "epochs": 4})
    assert_same_model(straight.folder, resumed.folder)
    latest = distkge.train(graph, tmp_path / "latest", **{**options, "epochs": 4, "eval_every": 0})
    assert not any(torch.equal(early[name], x) for name, x in latest.stored.parameters().items())
    saved = straight.stored.parameters()
    assert (
        distkge.load(straight.folder.path, model=Layered).evaluate()["mrr"]
        == straight.results()["test"]["mrr"]
    )
    straight.export(tmp_path / "export")
    torch.testing.assert_close(load_file(tmp_path / "export/parameters.safetensors"), saved)
    for source in "straight", "export":
        given = {"init_from": tmp_path / source, "freeze": True, "model": Layered, "epochs": 1}
        torch.testing.assert_close(
            distkge.train(graph, tmp_path / f"warm-{source}", **given).stored.parameters(), saved
        )


def states_after_training(folder):
    from distkge.options import JobOptions
    from distkge.parallel.join import join
    from distkge.training.runner import epochs
    from distkge.training.unsaved import fresh_trainer

    job, given = JobOptions(device="cpu", threads=1), {"dim": 8, "epochs": 1, "batch_size": 64}
    with join(job) as group, fresh_trainer(Dataset(folder), Layered, given, job, group) as trainer:
        list(epochs(trainer))
        return group.gather([x.tolist() for x in trainer.task.model.state_dict().values()])


def test_parameters_and_buffers_stay_equal_on_all_workers(graph):
    first, second = launch(f"{__name__}:states_after_training", {"folder": graph}, 2)
    assert first == second and any(first[2])  # the running mean


def test_a_loss_of_ones_own_equals_the_built_in_one_and_workers_call_back(graph, tmp_path):
    seen = []
    given = {
        **QUICK,
        "regularization": 0.01,
        "workers": 2,
        "own_negatives": 0.0,
        "anchor_negative": False,
    }
    own = distkge.train(graph, tmp_path / "own", **given, loss=hinge, callbacks=[seen.append])
    assert seen == own.metrics() and own.options.loss == "custom:hinge"
    given |= {"workers": 1}
    runs = [
        distkge.train(graph, tmp_path / name, **given, loss=loss, callbacks=[seen.append])
        for name, loss in (("file", f"{__file__}:hinge"), ("margin", "margin"))
    ]
    np.testing.assert_allclose(*(run.embeddings(["e1", "e2"]) for run in runs), atol=1e-3)
    assert [line["epoch"] for line in seen] == [1, 2] * 3
    with pytest.raises(UserError, match=r"--loss FILE\.py:hinge"):
        distkge.train(graph, tmp_path / "file", epochs=3)
    with pytest.raises(UserError, match="a value for each positive"):
        distkge.train(graph, tmp_path / "bad", **QUICK, loss=lambda a, b: hinge(a, b).mean())


def test_results_and_comparisons(graph, tmp_path, capsys):
    def train(name, **options):
        return cli(
            capsys, "train", graph, "--out", tmp_path / name, "--json", *flags(**QUICK | options)
        )

    _, out, err = train("idle", lr=1e-9)
    assert "75 test triples are too few to trust" in err
    stars = [(f"fan{i}", "likes", f"star{j}") for i in range(90) for j in (0, 1, 2 + i % 9)]
    distkge.train(stars, tmp_path / "stars", **QUICK, lr=1e-9)
    assert "no better than ranking by popularity" in capsys.readouterr().err
    results, run = json.loads(out), distkge.load(tmp_path / "idle")
    assert results == run.results() and results["versions"]["torch"] == torch.__version__
    assert results["test"].items() <= run.evaluate(baseline=True).items()
    ranks = run.ranks()
    by_triple = (1 / ranks["tail_rank"].to_numpy() + 1 / ranks["head_rank"].to_numpy()) / 2
    assert results["test"]["standard_error"]["mrr"] == pytest.approx(
        by_triple.std(ddof=1) / len(ranks) ** 0.5
    )
    scores = [
        json.loads(train(f"seed{seed}", seed=seed, lr=0.5)[1])["test"]["mrr"] for seed in range(3)
    ]
    folders = [tmp_path / "idle", *tmp_path.glob("seed*")]
    best, idle = cli_json(capsys, "compare", *folders)
    assert (best["seeds"], best["lr"], idle["lr"], "dim" in best) == (3, 0.5, 1e-9, False)
    assert (best["test_mrr"], best["test_mrr_sd"]) == pytest.approx(
        (np.mean(scores), np.std(scores, ddof=1))
    )
    assert cli(capsys, "compare", *folders, "--csv")[1].startswith("runs,seeds,lr,")
    assert f"{np.mean(scores):.4f}" in cli(capsys, "compare", *folders)[1]


def test_a_target_relation_gets_a_larger_hold_out(tmp_path):
    sizes = distkge.prepare(random_graph(200, 4, 4000), tmp_path, target_relation="r0").sizes
    assert 180 < sizes["valid"] + sizes["test"] < 300  # of about 750


def trials_of(folder, name="whole"):
    return search._study(distkge.support.storage.Location.of(folder), name, 0).trials


def test_a_search_starts_from_the_defaults_resumes_and_never_reads_test(
    graph, tmp_path, capsys, monkeypatch
):
    cells = Dataset.cells
    with monkeypatch.context() as patch:
        patch.setattr(
            Dataset,
            "cells",
            lambda self, split: cells(self, {"train": split, "valid": split}[split]),
        )
        for count in 2, 6:
            assert (
                cli(
                    capsys,
                    "tune",
                    graph,
                    "--out",
                    tmp_path / "study",
                    "--trials",
                    count,
                    *flags(**QUICK),
                )[0]
                == 0
            )
    trials = trials_of(tmp_path / "study")
    usual = distkge.train(graph, tmp_path / "usual", **QUICK).options
    assert len(trials) == 6 and all(getattr(usual, k) == v for k, v in trials[0].params.items())
    best = tomllib.loads((tmp_path / "study/best.toml").read_text())
    winner = max(trials, key=lambda trial: trial.value or 0)
    assert best["lr"] == winner.params["lr"] and best["dim"] == QUICK["dim"]
    assert (
        distkge.train(graph, tmp_path / "best", config=tmp_path / "study/best.toml").options.lr
        == best["lr"]
    )
    with pytest.raises(UserError, match="other data, options or space"):
        distkge.tune(graph, tmp_path / "study", trials=7)


def test_a_search_of_ones_own_space_on_two_workers(graph, tmp_path):
    space = {"lr": {"low": 0.01, "high": 1, "log": True}, "optimizer": ["adam", "adagrad"]}
    best = distkge.tune(graph, tmp_path, trials=5, space=space, workers=2, **QUICK)
    assert len(trials_of(tmp_path)) == 5 and 0.01 <= best["lr"] <= 1
    for bad, cause in (
        ({"lr": 3}, "a list"),
        ({"lrr": [3]}, "did you mean 'lr'"),
        ({"dim": [4]}, "both"),
    ):
        with pytest.raises(UserError, match=cause):
            distkge.tune(graph, tmp_path / "bad", space=bad, **QUICK)


def test_a_large_graph_is_searched_on_its_core(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "CORE_EDGES", 400)
    distkge.tune(random_graph(150, 4, 3000), tmp_path, trials=6, **QUICK)
    assert 400 <= sum(Dataset(tmp_path / "core").sizes.values()) < 450
    assert len(trials_of(tmp_path, "core")) == 4 and len(trials_of(tmp_path)) == 2


def test_each_leading_change_builds_on_the_best_options_so_far(graph, tmp_path):
    distkge.tune(graph, tmp_path, trials=5, epochs=2, threads=1, device="cpu")
    trials = trials_of(tmp_path)
    for at, name in enumerate(("dim", "negatives", "regularization", "regularization"), 1):
        best = max(trials[:at], key=lambda trial: trial.value).params
        assert [key for key, value in trials[at].params.items() if value != best[key]] == [name]


def test_callbacks_skip_the_epochs_that_a_killed_job_had_not_saved(graph, tmp_path):
    lines, seen = distkge.train(graph, tmp_path, **QUICK).metrics(), []

    def log(*more):
        text = "".join(json.dumps(line) + "\n" for line in (*lines, *more))
        (tmp_path / "metrics.jsonl").write_text(text)

    log({"epoch": 3, "seconds": 1.5})
    relay = distkge.api._relay(tmp_path, [seen.append])
    relay(True)
    log({"epoch": 3, "seconds": 2.5})
    relay(True)
    assert seen == [{"epoch": 3, "seconds": 2.5}]
