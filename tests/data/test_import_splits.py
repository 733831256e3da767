"""Given splits, and the held-out ones."""

import pytest
from imported import random_triples, rows, tsv

from distkge.support.errors import UserError

SPLITS = ("train", "valid", "test")
GRAPH = random_triples(4000, 900)
TRAIN, VALID, TEST = [("a", "r", "b"), ("b", "r", "c")], [("a", "r", "c")], [("c", "r", "a")]


def pairs(triples):
    return {frozenset((head, tail)) for head, _, tail in triples}


def names(triples):
    return {name for triple in triples for name in triple}


@pytest.mark.parametrize(
    "files",
    [
        ("train.txt", "valid.txt", "test.txt"),
        ("kg_train.tsv", "kg_dev.tsv", "kg_test.tsv"),
        ("train/part-0.tsv", "validation/part-0.tsv", "test/part-0.tsv"),
        ("data/train-00000-of-00001", "data/val-00000-of-00001", "data/test-00000-of-00001"),
        ("Train_data.csv", "Valid_data.csv", "Test_data.csv"),
    ],
)
@pytest.mark.parametrize("pattern", ["in", "in/*"])
def test_splits_are_found_by_name_and_never_merged(load, files, pattern):
    for name, triples in zip(files, (TRAIN, VALID, TEST), strict=True):
        load.file(f"in/{name}", tsv(triples))
    for stray in ("labels.partial.tsv", "regions.list", "train.py", "LICENSE"):
        load.file(f"in/{stray}", "not\ttriples")
    dataset = load(load.folder / pattern, holdout=None)
    assert [rows(dataset, split) for split in SPLITS] == [TRAIN, VALID, TEST]


def test_negatives_beside_the_splits_are_not_read(load):
    for name, triples in [("train", TRAIN), ("test", TEST), ("test_negatives", VALID)]:
        load.file(f"in/{name}.txt", tsv(triples))
    assert rows(load(load.folder / "in"), "test") == TEST


def test_a_file_named_as_a_split_leaves_train(load):
    load.file("in/a.tsv", tsv(TRAIN))
    dataset = load(load.folder / "in", test=str(load.file("in/b.tsv", tsv(TEST))), holdout=None)
    assert [rows(dataset, split) for split in SPLITS] == [TRAIN, [], TEST]


def test_holdout_fills_only_a_missing_split(load):
    given = str(load.file("given.tsv", tsv(GRAPH[:50])))
    dataset = load(GRAPH[50:], test=given, holdout=0.1)
    assert rows(dataset, "test") == sorted(GRAPH[:50]) and dataset.sizes["valid"] > 200
    with pytest.raises(UserError, match="--holdout"):
        load(GRAPH, valid=given, test=given, holdout=0.1)


def test_repeats_overlap_and_unseen_are_counted(load, capsys):
    test = [TRAIN[0], ("a", "r", "new"), ("a", "novel", "b")]
    options = {"test": str(load.file("given.tsv", tsv(test)))}
    dataset = load(TRAIN + TRAIN[:1], **options)
    counts = {"read": 6, "kept": 5, "dropped": {"repeats": 1}, "unseen": 2, "overlap": 1}
    assert dataset.manifest["import"] == counts
    assert rows(dataset, "test") == sorted(test)
    assert "Warning: 1 valid or test" in capsys.readouterr().err

    dataset = load(TRAIN, unseen="drop", **options)
    assert (dataset.entities, dataset.relations, rows(dataset, "test")) == (3, 1, TRAIN[:1])
    assert dataset.manifest["import"]["dropped"] == {"unseen in train": 2}


@pytest.mark.parametrize("share", [None, 0.8])
def test_holding_out_loses_nothing_and_leaks_no_mirror(load, share):
    rare = [(head, f"rare{at}", tail) for at, (head, _, tail) in enumerate(GRAPH[:40])]
    graph = sorted({*GRAPH, *rare, *((tail, relation, head) for head, relation, tail in GRAPH)})
    dataset = load(graph, holdout=share)
    train, valid, test = (rows(dataset, split) for split in SPLITS)
    assert sorted(train + valid + test) == graph
    assert names(train) == names(graph)
    assert len(pairs(train)) + len(pairs(valid)) + len(pairs(test)) == len(pairs(graph))
    for split in (valid, test):
        assert len(split) / len(graph) == pytest.approx((share or 0.1) / 2, rel=0.25)


def test_a_grown_graph_keeps_its_split(load):
    small, grown = load(GRAPH[:3000], holdout=0.2), load(GRAPH, holdout=0.2)
    for split in ("valid", "test"):
        assert rows(small, split) and set(rows(small, split)) <= set(rows(grown, split))


def test_nothing_to_hold_out(load, capsys):
    dataset = load([(f"h{i}", "r", f"t{i}") for i in range(300)], holdout=None)
    assert dataset.sizes == {"train": 300, "valid": 0, "test": 0}
    assert "no scores" in capsys.readouterr().err


def test_only_target_relations_are_held_out_and_their_inverses_leave_train(load):
    inverse = [(tail, "r1 inverse", head) for head, relation, tail in GRAPH if relation == "r1"]
    dataset = load(GRAPH + inverse, holdout=0.3, target_relation=("r1",))
    held = rows(dataset, "valid") + rows(dataset, "test")
    assert {relation for _, relation, _ in held} == {"r1"} and len(held) > 150
    assert rows(dataset) == sorted(t for t in GRAPH + inverse if not pairs([t]) & pairs(held))
    assert names(rows(dataset)) == names(GRAPH + inverse)
    assert dataset.relation_rows["name"].take(dataset.manifest["target_relations"]).to_pylist() == [
        "r1"
    ]


def test_given_splits_keep_only_target_relations(load):
    given = str(load.file("given.tsv", tsv(GRAPH[:50])))
    dataset = load(GRAPH[50:], test=given, target_relation=("r1",))
    assert rows(dataset, "test") == sorted(triple for triple in GRAPH[:50] if triple[1] == "r1")
    with pytest.raises(UserError, match="did you mean 'r1'"):
        load(GRAPH, target_relation=("r1x",))
