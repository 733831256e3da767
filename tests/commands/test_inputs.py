"""What is given is used or refused."""

import unicodedata

import numpy as np
import pytest
import torch
from graphs import QUICK, cli, cli_json, random_graph, tables, write_tsv

import distkge
from distkge import UserError
from distkge.models import DistMult

EDGES = [*random_graph(30, 24, 400), ("José", "née", "e1")]
LAYER = torch.nn.Linear(8, 8)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return distkge.train(EDGES, tmp_path_factory.mktemp("run"), **QUICK)


@pytest.mark.parametrize("keyword", ["splits", "top", "holdout"])
def test_unknown_keywords_raise(run, keyword):
    calls = run.evaluate, lambda **k: run.score(EDGES[:1], **k)
    for call in calls:
        with pytest.raises(UserError, match=f"no option '{keyword}'"):
            call(**{keyword: "valid"})
    with pytest.raises(UserError, match="no option 'topk'"):
        run.predict(head="e1", relation="r0", topk=3)


def test_one_pair_under_every_relation(run, tmp_path, capsys):
    triples = [("e1", f"r{i}", "e2") for i in range(24)]
    assert len(set(run.score(triples).tolist())) == 24
    file = write_tsv(tmp_path / "queries.tsv", [*((h, r, "?") for h, r, _ in triples), ("bad",)])
    assert "--bad-lines skip" in cli(capsys, "predict", run.folder, "--queries", file)[2]
    assert (
        len(cli_json(capsys, "predict", run.folder, "--queries", file, "--bad-lines", "skip")) == 24
    )


def test_no_triples_and_numbers_as_names(run, tmp_path):
    assert run.score([]).shape == (0,) and run.predict_many([]) == []
    assert run.embeddings([]).shape == (0, 8)
    numbered = distkge.train(np.array([[1, 0, 2], [2, 0, 3]]), tmp_path, **QUICK)
    assert np.array_equal(numbered.embeddings(1), numbered.embeddings(["1"]))


def test_a_name_in_another_unicode_form(run):
    head, relation = (unicodedata.normalize("NFD", name) for name in ("José", "née"))
    assert run.predict(head=head, relation=relation) == run.predict(head="José", relation="née")


@pytest.mark.parametrize(("relations", "ending"), [(24, "'r9'"), (50, " and 20 more")])
def test_a_list_of_relations_says_when_it_is_cut(tmp_path, relations, ending):
    with pytest.raises(UserError, match=f"{ending}$"):
        distkge.prepare(random_graph(30, relations, 900), tmp_path, target_relation="treats")


@pytest.mark.parametrize(
    "ids", [np.float32([[2**24, 0, 1]]), [(1.0, "r", "b")], [("a", "r", "b"), (2.0, "r", "b")]]
)
def test_floats_are_not_names(tmp_path, ids):
    with pytest.raises(UserError, match="string"):
        distkge.prepare(ids, tmp_path)


@pytest.mark.parametrize("optimizer", ["adagrad", "sgd"])
def test_only_the_ratios_of_weights_matter(tmp_path, optimizer):
    found = []
    for scale in 1, 1e-9, 0.01, 1e30:
        rows = [(*edge, scale * (1.0 + i % 3)) for i, edge in enumerate(EDGES)]
        distkge.train(rows, tmp_path / str(scale), **QUICK, weight_column="4", optimizer=optimizer)
        found.append(tables(tmp_path / str(scale))[0])
    for other in found[1:]:
        torch.testing.assert_close(other, found[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("first", "rest", "cause"), [(1e30, 1.0, r"weight is 1e\+30"), (0.0, 0.0, "weight of 0")]
)
def test_weights_that_leave_nothing_to_learn(tmp_path, first, rest, cause):
    rows = [(*edge, rest if i else first) for i, edge in enumerate(EDGES)]
    with pytest.raises(UserError, match=cause):
        distkge.train(rows, tmp_path, **QUICK, weight_column="4", holdout=0)


class Unregistered(DistMult):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.scales = torch.rand(self.dim)

    def query(self, head, relation):
        return self.scales * head * relation


class Borrowing(DistMult):
    def query(self, head, relation):
        return LAYER(head) * relation


@pytest.mark.parametrize("model", [Unregistered, Borrowing])
def test_a_model_with_weights_that_would_not_be_saved_is_refused(graph, tmp_path, model):
    with pytest.raises(UserError, match="neither trained nor saved"):
        distkge.train(graph, tmp_path, **QUICK, model=model)


def test_a_recipes_switch_can_be_turned_off(graph, tmp_path, capsys):
    small = "--dim", 4, "--epochs", 1, "--no-frequency-weights"
    assert (
        cli(capsys, "train", graph, "--out", tmp_path, "--recipe", "rotate-wn18rr", *small)[0] == 0
    )
    assert not distkge.load(tmp_path).options.frequency_weights


def test_an_option_with_no_effect_is_named(graph, tmp_path, capsys):
    distkge.train(graph, tmp_path, **QUICK, temperature=3)
    assert "--temperature has no effect" in capsys.readouterr().err
