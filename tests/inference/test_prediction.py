import shutil

import numpy as np
import pytest
from brute_force import Exported, all_named
from graphs import QUICK, cli, cli_json, write_tsv

import distkge
from distkge import UserError
from distkge.inference import plan as blocks


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    trained.export(folder := tmp_path_factory.mktemp("export"))
    return Exported(folder)


def assert_best(answers, names, scores, top):
    order = np.argsort(scores)[::-1][:top]
    assert [(a["rank"], a["name"]) for a in answers] == [
        (i + 1, names[j]) for i, j in enumerate(order)
    ]
    np.testing.assert_allclose([a["score"] for a in answers], np.array(scores)[order], atol=1e-5)


@pytest.mark.parametrize("top", [1, 10, 1000])
def test_predictions_are_the_best_unknown_answers(trained, exported, monkeypatch, top):
    monkeypatch.setattr(blocks, "HOST_BLOCK", (1, 9))
    known, names = all_named(trained.dataset), np.array(exported.names)
    others = names != "e3"  # the graph has no self-loops
    new = others & [("e3", "r1", name) not in known for name in names]
    scores = exported.tails("e3", "r1")
    assert_best(trained.predict(head="e3", relation="r1", top=top), names[new], scores[new], top)
    answers = trained.predict(tail="e3", relation="r1", top=top, include_known=True)
    assert_best(answers, names[others], exported.heads("r1", "e3")[others], top)


def test_files_of_queries_candidates_and_triples(trained, tmp_path, capsys):
    folder = trained.stored.folder
    queries = write_tsv(tmp_path / "queries.tsv", [("e3", "r1", "?"), ("?", "r0", "e5")])
    first, second = cli_json(capsys, "predict", folder, "--queries", queries, "--top", 3)
    assert first["answers"] == trained.predict(head="e3", relation="r1", top=3)
    assert second["answers"] == trained.predict(tail="e5", relation="r0", top=3)

    (tmp_path / "names.txt").write_bytes(b"\xef\xbb\xbfe1\r\n\r\n e2 \r\n")
    asked = "--head", "e3", "--relation", "r1", "--candidates", tmp_path / "names.txt"
    assert {a["name"] for a in cli_json(capsys, "predict", folder, *asked)} == {"e1", "e2"}

    best = first["answers"][0]
    triples = write_tsv(
        tmp_path / "triples.tsv", [("e3", "r1", best["name"])] * 2 + [("e3", "r1", "x")]
    )
    scores = [row["score"] for row in cli_json(capsys, "score", folder, triples, "--allow-unknown")]
    assert scores == [best["score"], best["score"], None]
    status, out, _ = cli(capsys, "score", folder, triples, "--allow-unknown")
    assert status == 0 and np.float32(out.splitlines()[1].split("\t")[3]) == best["score"]


def test_neighbors_and_embeddings_by_name(trained, exported):
    np.testing.assert_array_equal(
        trained.embeddings(["e9", "e1", "e9"])[::2], [exported.entities["e9"]] * 2
    )
    np.testing.assert_array_equal(
        trained.relation_embeddings(["r2"], True)[0], exported.reverse["r2"]
    )
    units = exported.table / np.linalg.norm(exported.table, axis=1, keepdims=True)
    others = np.array(exported.names) != "e9"
    cosines = units[others] @ units[~others][0]
    assert_best(trained.neighbors("e9", 5), np.array(exported.names)[others], cosines, 5)


def test_an_unknown_name_gets_close_matches(trained):
    with pytest.raises(UserError, match="no entity 'E12'; did you mean 'e12'"):
        trained.predict(head="E12", relation="r0")
    with pytest.raises(UserError, match=r"no relation 'r00'; did you mean 'r0'"):
        trained.score([("e1", "r00", "e2")])


def test_a_typed_graph_predicts_the_right_type(typed, tmp_path):
    def types(**options):
        answers = typed.predict(relation="buys", top=99, **options)
        return {answer["name"].partition("::")[0] for answer in answers}

    assert (types(head="user::1"), types(tail="item::1")) == ({"item"}, {"user"})
    assert types(head="19", any_type=True) == {"user", "item"}  # there is no item 19
    with pytest.raises(UserError, match="'1' has several types"):
        typed.neighbors("1")
    file = write_tsv(tmp_path / "rows.tsv", [("user", 1, "buys", "item", 1)])
    found = typed.score(file, columns="2,3,5", type_columns="1,4")
    assert found == typed.score([("user::1", "buys", "item::1")])


def test_a_moved_run_works_without_its_dataset(graph, tmp_path):
    dataset = shutil.copytree(graph, tmp_path / "dataset")
    run = distkge.train(dataset, tmp_path / "run", **QUICK)
    before = run.evaluate(), run.predict(head="e1", relation="r0")
    shutil.rmtree(dataset)
    run = distkge.load((tmp_path / "run").rename(tmp_path / "elsewhere"))
    assert (run.evaluate(), run.predict(head="e1", relation="r0")) == before
    assert run.export(tmp_path / "export")["entities"] == 61
