"""A loaded run: kept in memory, asked from threads, about pairs, and about new entities."""

import csv
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from brute_force import Exported, all_named, named
from graphs import QUICK, cli, cli_json, random_graph, write_tsv

import distkge
from distkge import UserError
from distkge.inference import pairs
from distkge.store import shards
from distkge.tables import spec

MODELS = [
    {},
    {"model": "transe", "distance": "l2"},
    {"model": "rotate"},
    {"model": "transr", "reciprocal": False},
]


@pytest.fixture(scope="module", params=MODELS, ids=str)
def run(request, graph, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spec, "PIECE_FLOATS", 200)  # several shards
        return distkge.train(graph, tmp_path_factory.mktemp("run"), **QUICK, **request.param)


def test_resident_and_streamed_answers_are_equal_from_many_threads(run, monkeypatch):
    extras = {}, {"top": 100}, {"include_known": True}, {"candidates": ["e9", "e3", "e30"]}
    queries = [{side: "e3", "relation": "r1", **x} for side, x in product(("head", "tail"), extras)]
    streamed = distkge.load(run.folder.path, memory="1MB")
    expected = [streamed.predict(**query) for query in queries]
    assert not streamed._opened._kept[2].is_resident
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda query: run.predict(**query), queries * 5)) == expected * 5
    monkeypatch.setattr(shards, "read_tensors", None)
    monkeypatch.setattr(run.dataset, "_parquet", None)
    assert [run.predict(**query) for query in queries] == expected


def test_an_evaluation_reads_each_shard_once(run, monkeypatch):
    files, read = [], shards.read_tensors
    monkeypatch.setattr(shards, "FEW", 1.1)
    monkeypatch.setattr(shards, "read_tensors", lambda *x: files.append(x[1]["file"]) or read(*x))
    assert distkge.load(run.folder.path).evaluate()["mrr"] == run.results()["test"]["mrr"]
    assert len(files) == len(set(files)) > 3


def test_the_best_pairs_and_relations_equal_brute_force(run, tmp_path, monkeypatch):
    monkeypatch.setattr(pairs, "SIDES", (7, 7))
    monkeypatch.setattr(pairs, "GATHERED", 2_000_000)
    run.export(tmp_path)
    exported, known = Exported(tmp_path), all_named(run.dataset)

    def both(head, relation, tail):
        at = exported.names.index
        return (
            exported.tails(head, relation)[at(tail)] + exported.heads(relation, tail)[at(head)]
        ) / 2

    every = [
        (h, "r2", t)
        for h, t in product(exported.names, repeat=2)
        if h != t and (h, "r2", t) not in known
    ]
    expected = sorted(every, key=lambda x: -both(*x))[:40]
    found = run.predict(relation="r2", top=40)
    assert [(x["head"], "r2", x["tail"]) for x in found] == expected
    assert [x["score"] for x in found] == run.score(expected, both=True).tolist()
    head, own, tail = named(run.dataset, "test")[0]
    others = [r for r in exported.relations if (head, r, tail) not in known]
    assert own not in others
    assert [x["name"] for x in run.predict(head=head, tail=tail)] == sorted(
        others, key=lambda r: -both(head, r, tail)
    )


def test_an_entity_is_its_own_answer_only_where_the_relation_has_self_loops(tmp_path):
    edges = [(f"e{i}", r, f"e{(i + 1) % 9}") for i in range(9) for r in "ab"] + [("e0", "b", "e0")]
    run = distkge.train(edges, tmp_path, **QUICK, holdout=0, undirected="a")
    for _ in range(2):
        assert ["e4" in {x["name"] for x in run.predict(head="e4", relation=r)} for r in "ab"] == [
            False,
            True,
        ]
    assert len(run.predict(relation="a", top=99)) == 9 * 8 // 2 - 9  # each pair once


def test_types_labels_and_files(typed, tmp_path, capsys):
    with pytest.raises(UserError, match="of type item, but the heads of buys are of type user"):
        typed.predict(head="item::1", relation="buys")
    queries = write_tsv(
        tmp_path / "q.tsv", [(x, "buys", "?") for x in ("user::1", "nobody", "item::1")]
    )
    assert [len(x["answers"]) for x in typed.predict_many(queries, top=2, allow_unknown=True)] == [
        2,
        0,
        0,
    ]
    labels = write_tsv(
        tmp_path / "labels.tsv", [(f"item::{i}", f"=lamp, no. {i}") for i in range(12)]
    )
    asked = "predict", typed.folder, "--relation", "buys", "--labels", labels
    found = cli_json(capsys, *asked, "--out", tmp_path / "pairs.parquet")
    assert pq.read_table(tmp_path / "pairs.parquet").to_pylist() == found
    assert {(x["head_type"], x["tail_type"], x["tail_label"][:5]) for x in found} == {
        ("user", "item", "=lamp")
    }
    assert cli(capsys, *asked, "--out", tmp_path / "pairs.csv")[:2] == (0, "")
    rows = list(csv.DictReader((tmp_path / "pairs.csv").read_text().splitlines()))
    assert [x["tail_label"] for x in rows] == [x["tail_label"].replace("=", "\\x3d") for x in found]
    assert cli(capsys, *asked, "--out", tmp_path / "pairs.xlsx")[0] == 2
    near = cli_json(
        capsys, "neighbors", typed.folder, "user::1", "user::2", "--type", "item", "--top", 50
    )
    assert [{x["type"] for x in one["answers"]} for one in near] == [{"item"}] * 2
    assert [x["name"] for x in near[1]["answers"]] == [
        x["name"] for x in typed.neighbors("user::2", 99) if x["type"] == "item"
    ]
    assert len(cli_json(capsys, "list", typed.folder, "entities", "--type", "item")) == 12
    assert "buys" in cli(capsys, "list", typed.folder, "relations")[1]


def test_query_vectors_serve_an_outside_index(trained):
    import faiss

    names = trained.entities()["name"].to_pylist()
    index = faiss.IndexFlatIP(trained.options.dim)
    index.add(trained.embeddings(names))
    _, (ids,) = index.search(trained.query_vectors(tails=["e3"], relation="r1"), 6)
    expected = trained.predict(tail="e3", relation="r1", top=5, include_known=True)
    assert [names[i] for i in ids if names[i] != "e3"][:5] == [x["name"] for x in expected]


@pytest.mark.parametrize(
    "model", [{}, {"model": "rotate", "reciprocal": False, "lr": 0.05, "margin": 4}], ids=str
)
def test_new_entities_rank_nearly_as_well_as_trained_ones(tmp_path, capsys, model):
    edges, new = random_graph(120, 4, 4000), {f"e{i}" for i in range(0, 120, 15)}
    theirs = [x for x in edges if new & {*x}]
    test, given = theirs[::5], [x for x in theirs if x not in theirs[::5]]
    options = {**QUICK, "dim": 32, "epochs": 12, "batch_size": 128, "holdout": 0, **model}
    whole = distkge.train([x for x in edges if x not in test], tmp_path / "whole", **options)
    run = distkge.train([x for x in edges if x not in theirs], tmp_path / "run", **options)
    larger = run.with_entities(given)
    assert larger.evaluate(triples=test)["mrr"] > 0.8 * whole.evaluate(triples=test)["mrr"] > 0.2
    assert (len(larger.entities()), len(run.entities())) == (120, 112)
    asked = (
        "--head",
        "e15",
        "--relation",
        "r1",
        "--new-edges",
        write_tsv(tmp_path / "new.tsv", given),
    )
    answers = cli_json(capsys, "predict", run.folder, *asked)
    assert answers == larger.predict(head="e15", relation="r1")
    assert not {("e15", "r1", x["name"]) for x in answers} & {*given}
    with pytest.raises(UserError, match="'x' has no edge to a known one"):
        run.with_entities([("x", "r1", "y"), ("y", "r1", "e1")])


def test_users_and_items_that_share_their_numbers(tmp_path):
    pairs = sorted(
        {(str(user), str(user * step % 17)) for user in range(30) for step in range(1, 6)}
    )
    file = write_tsv(tmp_path / "bought.tsv", pairs)
    run = distkge.train(file, tmp_path / "run", entity_types="user,item", **QUICK)
    best = run.predict(head="user::1", relation="edge", top=3)
    assert best == run.predict(head="1", top=3)
    for query in ("1", "?"), ("user::1", "edge", "?"):
        assert run.predict_many([query], top=3)[0]["answers"][0]["name"] == best[0]["name"]
    assert run.score([("user::1", "item::8")]) == run.score([("1", "8")])
    assert [x["name"] for x in run.predict(head="1", candidates=["16"])] == ["item::16"]
    (new := tmp_path / "new.csv").write_text("User ID,Item ID\nnew,8\nnew,12\n")
    larger = run.with_entities(new)
    assert larger.entities("user")["name"][-1].as_py() == "user::new"
    assert larger.neighbors("new") == larger.neighbors("user::new")


def test_false_triples_with_no_splits_are_as_many_as_the_true(tmp_path):
    triples = [(f"e{a}", "r", f"e{b}", (-1) ** (a + b)) for a, b in product(range(30), repeat=2)]
    run = distkge.train(write_tsv(tmp_path / "all.tsv", triples), tmp_path / "run", **QUICK)
    found = run.evaluate(false_triples=True)
    assert found["false_triples"] == found["true_triples"]


def test_reading_options_reach_the_false_triples_of_a_probability(run, tmp_path):
    names, relation = run.entities()["name"].to_pylist(), run.relations()["name"][0].as_py()
    false = [(head, relation, tail) for head, tail in product(names[:5], names[5:9])]
    write_tsv(tmp_path / "usual/valid.tsv", false)
    write_tsv(tmp_path / "turned/valid.tsv", [(r, t, h) for h, r, t in false])
    query = {"head": names[0], "relation": relation, "probability": True}
    found = run.predict(**query, false_triples=tmp_path / "turned", columns="3,1,2")
    assert found == run.predict(**query, false_triples=tmp_path / "usual")


def test_a_missing_list_of_candidates_is_no_win(run):
    names, relation = run.entities()["name"].to_pylist(), run.relations()["name"][0].as_py()
    rows = [{"head": x, "relation": relation, "tail": names[0]} for x in names[1:9]]
    lists = {"tail_candidates": names[9:19], "head_candidates": names[9:19]}
    apart = [dict.fromkeys(lists) | row | {k: v} for row in rows for k, v in lists.items()]
    together = run.evaluate(candidates=[row | lists for row in rows])
    assert run.evaluate(candidates=apart)["mrr"] == pytest.approx(together["mrr"])


LOG = [(user, item) for user in range(6) for item in range(3, 9) if (user + item) % 3]
SHOP = {"relation": "buys", "entity_types": "user,item", "holdout": 0}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Some users and items have the same numbers."""
    return distkge.train(LOG, tmp_path_factory.mktemp("shop"), **QUICK, **SHOP)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.tsv", "item::4\tlamp\nuser::3\tAda\n8\trug\n"),
        ("labels.csv", "id,title,type\n4,lamp,item\n3,Ada,user\n8,rug,goods\n"),
        (
            "labels.jsonl",
            '{"id": 4, "name": "lamp", "category": ["item"]}\n'
            '{"id": "user::3", "name": "Ada"}\n{"id": 8, "name": "rug"}',
        ),
    ],
)
def test_a_label_goes_to_the_entity_of_its_type(shop, tmp_path, name, text):
    (labels := tmp_path / name).write_text(text)
    imported = distkge.train(LOG, tmp_path / "run", **QUICK, **SHOP, labels=labels)
    for run in imported, distkge.load(shop.folder.path, labels=labels):
        found = {x["name"]: x["label"] for x in run.entities().drop_null().to_pylist()}
        assert found == {"item::4": "lamp", "user::3": "Ada", "item::8": "rug"}


def test_a_label_that_two_types_could_have_is_refused(shop, tmp_path):
    labels = write_tsv(tmp_path / "labels.tsv", [("4", "lamp"), ("8", "rug")])
    with pytest.raises(UserError, match="'item::4' or 'user::4'"):
        distkge.prepare(LOG, tmp_path / "data", **SHOP, labels=labels)
    with pytest.raises(UserError, match="'item::4' or 'user::4'"):
        distkge.load(shop.folder.path, labels=labels).predict(head="0")


def test_a_batch_takes_bare_candidates_as_one_query_does(shop):
    (batch,) = shop.predict_many([("0", "buys", "?")], candidates=["3", "6"])
    assert batch["answers"] == shop.predict(head="0", candidates=["3", "6"]) != []


def test_a_new_entity_is_not_fitted_to_false_triples(run):
    edges = [("new", "r0", "e1", False), ("new", "r0", "e2", True)]
    rows = [dict(zip(("subject", "predicate", "object", "negated"), x, strict=True)) for x in edges]
    marked, true = run.with_entities(pa.Table.from_pylist(rows)), run.with_entities([edges[0][:3]])
    assert marked.predict(head="new", relation="r0", top=99) == true.predict(
        head="new", relation="r0", top=99
    )


def test_neighbors_reads_its_names_in_an_encoding(shop, tmp_path, capsys):
    (names := tmp_path / "names.txt").write_text("item::8\n", "utf-16")
    (found,) = cli_json(capsys, "neighbors", shop.folder, "--names", names, "--encoding", "utf-16")
    assert [x["name"] for x in found["answers"]] == [x["name"] for x in shop.neighbors("item::8")]
    assert cli(capsys, "neighbors", shop.folder, "item::8", "--header", "yes")[0] == 2
