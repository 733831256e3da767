from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from brute_force import Exported, all_named, named, ranks
from graphs import QUICK

import distkge
from distkge.catalog import MODELS
from distkge.inference import plan as blocks
from distkge.inference.ranking import Ranking
from distkge.inference.scoring import Scorer
from distkge.models.registry import BUILT_IN
from distkge.parallel import budget
from distkge.parallel.group import CPU, Group
from distkge.parallel.launch import launch
from distkge.tables import spec
from distkge.tables.reader import ResidentTable


def assert_scores(found, expected):
    assert found["mrr"] == pytest.approx((1 / expected).mean())
    assert found["mean_rank"] == pytest.approx(expected.mean())
    assert [found[f"hits@{k}"] for k in (1, 3, 10)] == [(expected <= k).mean() for k in (1, 3, 10)]


@pytest.mark.parametrize("reciprocal", [True, False])
@pytest.mark.parametrize("model", MODELS)
def test_the_export_alone_gives_the_same_ranks_and_scores(graph, tmp_path, model, reciprocal):
    run = distkge.train(graph, tmp_path / "run", **QUICK, model=model, reciprocal=reciprocal)
    run.export(tmp_path / "export")
    exported, test = Exported(tmp_path / "export"), named(run.dataset, "test")
    assert_scores(run.evaluate(), ranks(exported, test, all_named(run.dataset)))
    expected = [exported.tails(h, r)[exported.names.index(t)] for h, r, t in test]
    np.testing.assert_allclose(run.score(test), expected, rtol=1e-4, atol=1e-5)


def ranks_here(folders):
    from distkge.options import JobOptions
    from distkge.parallel.join import join

    found = []
    with join(JobOptions(device="cpu")) as group:
        for run in map(distkge.load, folders):
            scorer = Scorer.of_run(run.stored, run._opened._model, JobOptions(), group)
            assert 0 < len(scorer.entities.spans()) <= -(-14 // group.size)
            found.append(Ranking(run.dataset, run.dataset.triples("test")).ranks(scorer).tolist())
    return found


def test_one_two_and_three_workers_give_the_same_ranks(graph, tmp_path, monkeypatch):
    monkeypatch.setattr(spec, "PIECE_FLOATS", 80)  # many shards
    folders = [str(tmp_path / model) for model in ("complex", "transr", "rotate")]
    for folder in folders:
        distkge.train(graph, folder, **QUICK, model=folder.rpartition("/")[2], optimizer="adam")
    alone = ranks_here(folders)
    for workers in 2, 3:
        assert launch(f"{__name__}:ranks_here", {"folders": folders}, workers) == alone
    monkeypatch.setattr(blocks, "HOST_BLOCK", (7, 21))
    monkeypatch.setattr(budget, "HOST_WORKSPACES", (50_000,))
    scorer = distkge.load(folders[0])._opened.use(lambda loaded: loaded.scorer)
    assert len(scorer.passes(np.zeros(100, int))) > 2
    assert ranks_here(folders) == alone


def filled(count, width, value):
    row = torch.linspace(0.1, 1, width) * value
    return ResidentTable(row.expand(count, -1))


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("value", [0, 0.3, torch.nan])
@pytest.mark.parametrize("name", MODELS)
def test_a_constant_model_scores_as_chance_and_a_nan_is_an_error(trained, name, value, plain):
    dataset, model = trained.dataset, BUILT_IN[name](38)
    tables = (
        filled(dataset.entities, 38, value),
        filled(2 * dataset.relations, model.relation_width, 1),
    )
    scorer = Scorer(blocks.ScoringPlan(model, CPU, plain, 1 << 26), True, *tables, Group())
    test = Ranking(dataset, dataset.triples("test"))
    if np.isnan(value):
        with pytest.raises(distkge.TrainingError, match="not finite"):
            test.ranks(scorer)
        return
    known = all_named(dataset)
    answers = Counter((h, r, 0) for h, r, _ in known) + Counter((t, r, 1) for _, r, t in known)
    rivals = [
        [61 - answers[t[2 * side], t[1], side] for t in named(dataset, "test")] for side in (0, 1)
    ]
    assert (test.ranks(scorer) == 1 + np.array(rivals) / 2).all()


def test_breakdowns_and_the_baseline(trained, tmp_path):
    trained.export(tmp_path / "export")
    exported, dataset = Exported(tmp_path / "export"), trained.dataset
    test, train, known = named(dataset, "test"), named(dataset, "train"), all_named(dataset)
    popular = SimpleNamespace(
        names=exported.names,
        tails=lambda _, r: [sum(e[1:] == (r, name) for e in train) for name in exported.names],
        heads=lambda r, _: [sum(e[:2] == (name, r) for e in train) for name in exported.names],
    )
    found = trained.evaluate(by=["relation", "side", "kind"], baseline=True)
    expected, baseline = ranks(exported, test, known), ranks(popular, test, known)
    assert_scores(found["baseline"], baseline)
    assert_scores(found["by_side"]["head"], expected[1])
    assert_scores(found["by_kind"]["N-N"], expected)
    for relation, scores in found["by_relation"].items():
        mine = [r == relation for _, r, _ in test]
        assert_scores(scores, expected[:, mine])
        assert_scores(scores["baseline"], baseline[:, mine])
    assert sum(scores["triples"] for scores in found["by_relation"].values()) == len(test)


def test_relation_kinds(tmp_path):
    edges = [(f"a{i}", "one", f"b{i}") for i in range(6)] + [
        ("a0", "has", f"b{i}") for i in range(6)
    ]
    edges += [(f"b{i}", "in", "a0") for i in range(6)]
    run = distkge.train(edges, tmp_path / "run", **QUICK, holdout=0)
    for relation, kind in {"one": "1-1", "has": "1-N", "in": "N-1"}.items():
        triples = [edge for edge in edges if edge[1] == relation]
        assert list(run.evaluate(triples=triples, by="kind")["by_kind"]) == [kind]


def test_new_triples_are_ranked_and_unknown_ones_counted(trained, tmp_path):
    trained.export(tmp_path / "export")
    new = [("e1", "r0", "e2"), ("e1", "r0", "e3")]
    found = trained.evaluate(triples=[*new, ("e1", "r0", "nobody")])
    assert (found["triples"], found["unknown"]) == (2, 1)
    assert_scores(
        found, ranks(Exported(tmp_path / "export"), new, all_named(trained.dataset) | set(new))
    )
    assert trained.evaluate(limit=5)["triples"] == 5


def test_ranks_among_the_right_type(typed):
    among_all, among_type = (
        typed.evaluate(typed=flag, by="side")["by_side"] for flag in (False, True)
    )
    assert among_type["tail"]["mean_rank"] < among_all["tail"]["mean_rank"]
    assert typed.evaluate(typed=True, by="side")["by_side"]["tail"]["hits@10"] == 1  # 8 rivals
