"""The other protocols, against the packages that define them."""

import sys
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
import torch
from brute_force import all_named, named
from graphs import QUICK, cli, cli_json, write_tsv
from sklearn import metrics

import distkge
from distkge.inference.classification import Calibration, Judged

NAMES = [f"e{i}" for i in range(61)]


def test_given_candidates_rank_as_in_ogb(graph, tmp_path):
    with mock.patch.dict(sys.modules, outdated=None):  # it would ask the web for its latest release
        from ogb.linkproppred import Evaluator
    run = distkge.train(graph, tmp_path, **QUICK, model="transh", reciprocal=False)
    test = named(run.dataset, "test")
    heads, tails = np.random.default_rng(0).choice(NAMES, (2, len(test), 20)).tolist()
    rows = [
        {"head": h, "relation": r, "tail": t, "head_candidates": a, "tail_candidates": b}
        for (h, r, t), a, b in zip(test, heads, tails, strict=True)
    ]
    rivals = [(h, r, x) for (h, r, _), given in zip(test, tails, strict=True) for x in given]
    rivals += [(x, r, t) for (_, r, t), given in zip(test, heads, strict=True) for x in given]
    scores = {
        "y_pred_pos": run.score(test * 2),
        "y_pred_neg": run.score(rivals, columns="1,2,3").reshape(-1, 20),
    }
    expected, found = (
        Evaluator("ogbl-wikikg2").eval({k: torch.from_numpy(v) for k, v in scores.items()}),
        run.evaluate(candidates=pa.Table.from_pylist(rows)),
    )
    for name in "mrr", "hits@1", "hits@10":
        assert found[name] == pytest.approx(expected[f"{name}_list"].mean().item())


@pytest.fixture(scope="module")
def false(trained, tmp_path_factory):
    random, known, folder = (
        np.random.default_rng(0),
        all_named(trained.dataset),
        tmp_path_factory.mktemp("false"),
    )
    found = {}
    for split in "valid", "test":
        drawn = ((h, r, str(random.choice(NAMES))) for h, r, _ in named(trained.dataset, split))
        found[split] = [triple for triple in drawn if triple not in known]
        write_tsv(folder / f"{split}.tsv", found[split])
    return folder, found


def test_classification_agrees_with_scikit_learn(trained, false, capsys):
    folder, given = false
    found = cli_json(capsys, "eval", trained.folder, "--false-triples", folder)

    def judged(split):
        triples = named(trained.dataset, split) + given[split]
        truth = np.arange(len(triples)) < len(triples) - len(given[split])
        return np.array([r for _, r, _ in triples]), trained.score(triples), truth

    (kinds, scores, truth), valid = judged("test"), judged("valid")
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(truth, scores))
    assert found["average_precision"] == pytest.approx(
        metrics.average_precision_score(truth, scores)
    )
    said = np.zeros(len(truth), bool)
    for kind in set(kinds):
        own, right = (x[valid[0] == kind] for x in valid[1:])
        levels = np.sort(own.astype(float))[::-1]
        cuts = np.array([np.inf, *(levels[1:] + levels[:-1]) / 2, -np.inf])
        hits = ((own > cuts[:, None]) == right).sum(1)
        best = cuts[hits == hits.max()]
        said[kinds == kind] = scores[kinds == kind] > best[len(best) // 2]
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(truth, said))
    assert found["f1"] == pytest.approx(metrics.f1_score(truth, said))


def test_false_triples_that_came_with_the_graph(trained, false, tmp_path):
    write_tsv(tmp_path / "in/train.tsv", named(trained.dataset, "train"))
    for split, given in false[1].items():
        marked = [(*x, 1) for x in named(trained.dataset, split)] + [(*x, -1) for x in given]
        write_tsv(tmp_path / f"in/{split}.tsv", marked)
    run = distkge.train(tmp_path / "in", tmp_path / "run", **QUICK)
    found = run.evaluate(false_triples=True)
    assert (
        found == run.evaluate(false_triples=false[0]) == run.evaluate(false_triples=tmp_path / "in")
    )
    assert run.evaluate(triples=tmp_path / "in/test.tsv")["triples"] == found["true_triples"]


def test_recall_and_ndcg(trained):
    test, known = named(trained.dataset, "test"), all_named(trained.dataset)
    recalls, gains = [], []
    for head, relation in {(h, r) for h, r, _ in test}:
        tails = [
            x
            for x in NAMES
            if x != head and ((head, relation, x) in test or (head, relation, x) not in known)
        ]
        truth = np.array([(head, relation, x) in test for x in tails])
        scores = trained.score([(head, relation, x) for x in tails])
        recalls.append(truth[np.argsort(-scores)[:5]].sum() / truth.sum())
        gains.append(metrics.ndcg_score([truth], [scores], k=5))
    found = trained.evaluate(at=5)
    assert (found["recall@5"], found["ndcg@5"]) == pytest.approx((np.mean(recalls), np.mean(gains)))


def test_each_triples_ranks(trained, tmp_path, capsys):
    found = cli_json(capsys, "eval", trained.folder, "--ranks", tmp_path / "ranks.parquet")
    table = pa.parquet.read_table(tmp_path / "ranks.parquet")
    assert [tuple(x.values())[:3] for x in table.to_pylist()] == named(trained.dataset, "test")
    assert np.mean(1 / np.array([table["tail_rank"], table["head_rank"]])) == pytest.approx(
        found["mrr"]
    )


def test_calibration_recovers_known_odds_and_follows_the_base_rate():
    random = np.random.default_rng(0)
    kinds, truth = random.integers(2, size=40_000), random.random(40_000) < 0.3
    scores = 5 * kinds + random.normal(np.where(truth, 1, -1))  # log odds: 2 (score - 5 kind)
    fitted = Calibration.of(Judged(kinds, scores, truth), 3)
    np.testing.assert_allclose(fitted.lines[:2], [[2, 0], [2, -10]], atol=0.3)
    assert fitted.probabilities(kinds, scores, 0.3).mean() == pytest.approx(0.3, abs=0.01)


def test_probabilities_by_the_command_line(trained, false, capsys):
    asked = "score", trained.folder, false[0] / "test.tsv", "--probability"
    for more in [], ["--false-triples", false[0]]:
        even, rare = (
            [x["probability"] for x in cli_json(capsys, *asked, *more, "--base-rate", rate)]
            for rate in (0.5, 0.01)
        )
        assert 0 <= np.mean(rare) < np.mean(even) < 0.5
    assert "assume that 2% of such triples" in cli(capsys, *asked, "--base-rate", 0.02)[2]
    (best,) = trained.predict(tail="e3", relation="r1", top=1, probability=True)
    assert best["probability"] == pytest.approx(
        trained.score([(best["name"], "r1", "e3")], probability=True)[0]
    )
