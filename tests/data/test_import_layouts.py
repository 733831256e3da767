"""Layouts that people train on: each gives its right graph, or asks with options that work."""

import gzip
import io
import json
import re
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest
import torch
from imported import random_triples, rows, table, tsv

import distkge
from distkge.data.dataset import FALSE_TRIPLES, SPLITS
from distkge.support.errors import UserError

TRIPLES = sorted(random_triples(300, 40))
PAIRS = sorted({(head, tail) for head, _, tail in TRIPLES})
EDGES = [(head, "edge", tail) for head, tail in PAIRS]
NUMBERED = [(head[1:], tail[1:]) for head, tail in PAIRS]


def lines(rows, mark, *top):
    return "".join(f"{line}\n" for line in top) + tsv(rows).replace("\t", mark)


def with_third(pairs, value):
    return [(*pair, value(i)) for i, pair in enumerate(pairs)]


def readings(load, source):
    """The dataset that each reading of the question gives."""
    with pytest.raises(UserError, match="It starts") as caught:
        load(source)
    found = {}
    for what, words in re.findall(r"(?:\. F|; f)or ([^;]*?) give (--[^;]*)", str(caught.value)):
        options = {k.replace("-", "_"): v for k, v in re.findall(r"--(\S+) (\S+)", words)}
        found[what] = load(source, **options)
    return found


PAIR_FILES = {
    "header": lines(PAIRS, ",", "source,target"),
    "header the other way": lines([pair[::-1] for pair in PAIRS], ";", "to;from"),
    "bare": lines(PAIRS, " "),
    "tabs and comments": lines(PAIRS, "\t", "# A graph, of 40 nodes", "# FromNodeId\tToNodeId")
    + "#end\n",
    "spaces and comments": lines(PAIRS, " ", "% sym unweighted", "# two words", "# one"),
    "numbered header": lines(PAIRS, " ", "protein1 protein2"),
    "plain words": lines(PAIRS, ",", "first,second"),
    "an index": lines([(i, *pair) for i, pair in enumerate(PAIRS)], ",", ",source,target"),
}


@pytest.mark.parametrize("case", PAIR_FILES)
def test_a_list_of_pairs(load, case):
    assert rows(load.text(PAIR_FILES[case])) == EDGES


def test_a_comment_after_a_pair_is_named(load):
    assert "a comment needs a line of its own" in load.refusal(lines(PAIRS, " ") + "a b # new\n")


def test_gephis_undirected_edges_get_advice_that_works(load, capsys):
    text = lines([(*pair, "Undirected") for pair in PAIRS], ",", "Source,Target,Type")
    load.text(text)
    assert "give --undirected Undirected" in capsys.readouterr().err
    found = {edge[::2] for edge in rows(load.text(text, undirected=("Undirected",)))}
    assert found == {pair[::step] for pair in PAIRS for step in (1, -1)}


def test_pairs_with_a_name_and_weights_from_files_frames_and_arrays(load):
    weighted = with_third(PAIRS, lambda i: i % 4 / 2)
    expected = [(head, "cites", tail, weight) for head, tail, weight in weighted]
    frame = pd.DataFrame(weighted, columns=["source", "target", "weight"])
    records = frame.to_json(orient="records", lines=True)
    for source in (
        frame,
        load.file("g.csv", frame.to_csv(index=False)),
        load.file("g.jsonl", records),
    ):
        assert rows(load(source, relation="cites")) == expected
    ids = np.array(NUMBERED, int)
    for source in ids, torch.from_numpy(ids), torch.from_numpy(ids.T), NUMBERED:
        assert rows(load(source)) == sorted((head, "edge", tail) for head, tail in NUMBERED)
    assert "--relation is for a list of pairs" in load.refusal(tsv(TRIPLES), relation="cites")


THIRD_COLUMNS = {
    "scores": lines(with_third(PAIRS, lambda i: 150 + i), " ", "protein1 protein2 combined_score"),
    "networkx": lines(with_third(PAIRS, lambda i: "{}"), " "),
    "weights": lines(with_third(PAIRS, lambda i: i / 7), " "),
    "value": lines(with_third(PAIRS, lambda i: i % 25), ",", "source,target,value"),
    "dates": lines(with_third(PAIRS, lambda i: f"2020-01-{1 + i % 28:02}"), ",", "src,dst,when"),
    "numbers and times": lines(with_third(NUMBERED, lambda i: 1_600_000_000 + i), " "),
}


@pytest.mark.parametrize("case", THIRD_COLUMNS)
def test_a_third_column_that_is_no_tail_is_asked_about(load, case):
    found = readings(load, load.file("g.txt", THIRD_COLUMNS[case]))
    assert found["columns 1 and 2 as pairs alone"].info()["train"] == len(PAIRS)
    assert found["columns 1 and 2 as pairs alone"].entities == 40
    assert ("column 3 as a weight" in found) == (case not in ("networkx", "dates"))


@pytest.mark.parametrize("digits", [False, True])
def test_the_order_head_tail_relation(load, digits):
    triples = [tuple(x[digits:] for x in triple) for triple in TRIPLES]
    found = readings(load, load.file("g.tsv", tsv((h, t, r) for h, r, t in triples)))
    assert rows(found["column 3 as the relation"]) == sorted(triples)
    assert rows(load.text(tsv(triples))) == sorted(triples)


def test_graphs_that_only_look_odd_pass_unasked(load):
    described = TRIPLES + [(f"r{i}", "type", "Property") for i in range(5)]
    many_relations = random_triples(900, 14, 55)
    users_and_items = [(i % 150, i % 3, 200 + i % 70) for i in range(400)]
    for triples in described, many_relations, users_and_items:
        assert load.text(tsv(triples)).sizes["train"] == len(triples)


def test_users_and_items_are_not_merged_unasked(load):
    users, items = ({pair[side] for pair in NUMBERED} for side in (0, 1))
    found = readings(load, load.file("g.csv", lines(NUMBERED, ",", "user_id,item_id")))
    assert found["two kinds"].entities == len(users) + len(items)
    assert found["one kind"].entities == len(users | items)
    rated = with_third(NUMBERED, lambda i: 1.0 + i % 5)
    frame = pd.DataFrame(rated, columns=["userId", "movieId", "rating"])
    for source in frame, load.file("ratings.csv", frame.to_csv(index=False)):
        found = readings(load, source)
        assert {one.entities for one in found.values()} == {len(users) + len(items)}
        assert [(x.relations, x.weighted) for x in found.values()] == [
            (5, False),
            (1, True),
            (1, False),
        ]
    stamped = [(*row, 978_300_000) for row in rated]
    found = readings(load, load.file("ratings.dat", lines(stamped, "::")))
    assert found["pairs of two kinds, as users and items,"].entities == len(users) + len(items)


def test_type_columns_are_found_by_their_names(load):
    text = lines(
        [("user", h, "buys", "item", t) for h, t in NUMBERED],
        "\t",
        "head_type\thead\trelation\ttail_type\ttail",
    )
    assert load.text(text).manifest["types"] == ["item", "user"]
    assert load.text(text).entities > load.text(text, entity_types="same").entities == 40


HEADERS = {
    "g.sif.gz": gzip.compress(lines(TRIPLES, "\t", "source\tmetaedge\ttarget").encode()),
    "frame.tsv": lines(TRIPLES, "\t", "0\t1\t2"),
    "g.kg": lines(TRIPLES, "\t", "head_id:token\trelation_id:token\ttail_id:token"),
    "kgx.tsv": lines([(*x, "RO:1") for x in TRIPLES], "\t", "subject\tpredicate\tobject\trelation"),
    "kgx-empty.tsv": lines(
        [(*x, "") for x in TRIPLES], "\t", "subject\tpredicate\tobject\trelation"
    ),
    "neo4j.csv": lines(TRIPLES, ",", ":START_ID(Person),:TYPE,:END_ID(Person)"),
    "remarks.tsv": lines(TRIPLES, "\t", "# made on a Monday", "#"),
}


@pytest.mark.parametrize("name", HEADERS)
def test_headers_are_no_triples(load, name):
    assert rows(load.text(HEADERS[name], name)) == TRIPLES


def test_false_triples_are_kept_apart(load):
    marked = [(*x, "True" if i % 4 == 0 else "") for i, x in enumerate(TRIPLES)]
    dataset = load.text(lines(marked, "\t", "subject\tpredicate\tobject\tnegated"))
    assert rows(dataset) == [x[:3] for x in marked if not x[3]]
    load.file("split/train.tsv", tsv(TRIPLES[20:]))
    folder = load.file(
        "split/test.tsv", tsv((*x, (-1) ** i) for i, x in enumerate(TRIPLES[:20]))
    ).parent
    for options in {}, {"columns": "1,2,3"}, {"truth_column": "4"}:
        dataset = load(folder, **options)
        assert rows(dataset, "test") == TRIPLES[:20:2]
        false = [tuple(row.values()) for row in table(dataset, FALSE_TRIPLES).to_pylist()]
        assert false == [(*x, "test") for x in TRIPLES[1:20:2]]
    assert load(folder, columns="1,2,3", truth_column="none").sizes["test"] == 20
    labelled = lines(with_third(PAIRS, lambda i: i % 2), ",", "source,target,label")
    assert rows(load.text(labelled)) == EDGES[1::2]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("g_nodes.tsv", "id\tcategory\tname\ne1\tGene\tone\ne2\tDrug\ttwo\nlone\tGene\tx\n"),
        ("people.csv", "personId:ID,name,:LABEL\ne1,one,Gene\ne2,two,Drug\n"),
    ],
)
def test_a_node_table_gives_labels_and_types(load, name, text):
    load.file(f"g/{name}", text)
    dataset = load(load.file("g/edges.tsv", tsv(TRIPLES)).parent)
    assert rows(dataset) == TRIPLES
    found = {x["name"]: (x["label"], x["type"]) for x in table(dataset, "entities").to_pylist()}
    assert [found[x] for x in ("e1", "e2", "e3")] == [
        ("one", "Gene"),
        ("two", "Drug"),
        (None, "other"),
    ]


def test_labels_with_no_header(load):
    dataset = load(TRIPLES, labels=str(load.file("labels.tsv", "e1\tone, or so\ne2\ttwo\n")))
    labels = table(dataset, "entities").select(["name", "label"]).drop_null().to_pylist()
    assert sorted(tuple(x.values()) for x in labels) == [("e1", "one, or so"), ("e2", "two")]


def test_partitioned_folders_arrow_numpy_and_archives(load):
    whole = pa.table(list(zip(*TRIPLES, strict=True)), names=["src", "relation", "dst"])
    stamped = whole.append_column("ts", pa.array(range(len(whole))))
    pq.write_to_dataset(stamped, load.folder / "hive", ["relation"])
    for kind, frame in whole.to_pandas().groupby("relation"):
        load.file(f"csv/relation={kind}/part.csv", frame[["src", "dst"]].to_csv(index=False))
    feather.write_feather(whole, load.folder / "g.feather")
    load.file("saved/dataset_dict.json", json.dumps({"splits": ["train"]}))
    with pa.ipc.new_stream(
        str(load.file("saved/train/state.json", "{}").with_name("data.arrow")), whole.schema
    ) as stream:
        stream.write(whole)
    np.save(load.folder / "g.npy", np.array(TRIPLES))
    with zipfile.ZipFile(load.folder / "g.zip", "w") as archive:
        archive.writestr("train.txt", tsv(TRIPLES))
    sources = [load.folder / x for x in ("hive", "csv", "g.feather", "saved", "g.npy")]
    for source in *sources, f"zip://train.txt::{load.folder}/g.zip":
        assert rows(load(source)) == TRIPLES


def test_n3_backslashes_and_formats_that_are_not_read(load):
    assert rows(load.text("<http://a.test/x> <http://a.test/p> <http://a.test/y> .\n", "g.n3")) == [
        ("http://a.test/x", "http://a.test/p", "http://a.test/y")
    ]
    text = 'src,rel,dst\n"The \\"Pit\\", Upper",near,Elm\n"C:\\",near,Oak\n'
    assert [head for head, _, _ in rows(load.text(text))] == ["C:\\", 'The "Pit", Upper']
    for name, word in ("g.obo", "OBO"), ("g.graphml", "GraphML"):
        assert re.search(f"{word} format; convert", load.refusal("anything", name))
    assert "--bad-lines" not in load.refusal(tsv(TRIPLES), type_separator=":")
    assert "--bad-lines" not in load.refusal(
        "@prefix a: <http://a.test/> .\na:x a:p a:y .\n", "g.nt"
    )


def test_held_out_splits_from_python(tmp_path):
    ids = torch.tensor([[int(x[1:]) for x in triple] for triple in TRIPLES])
    frame = pd.DataFrame(ids[:10].numpy(), columns=["head", "relation", "tail"])
    given = {"valid": frame, "test": ids[10:30], "dim": 4, "epochs": 1, "quiet": True}
    assert distkge.train(ids[30:], tmp_path, **given).dataset.sizes == dict(
        zip(SPLITS, (len(ids) - 30, 10, 20), strict=True)
    )
    assert len(distkge.train(ids[30:], tmp_path, **given | {"epochs": 2}).metrics()) == 2


@pytest.mark.parametrize("which", [("r1",), ("all",)])
def test_undirected_relations_hold_both_ways_and_no_mirror_leaks(load, which):
    dataset = load(TRIPLES, undirected=which, holdout=0.3)
    found = [set(rows(dataset, split)) for split in SPLITS]
    mirrors = {(t, r, h) for h, r, t in TRIPLES if which[0] in (r, "all")}
    assert set.union(*found) == {*TRIPLES} | mirrors and sum(map(len, found)) == len(
        set.union(*found)
    )
    assert all((t, r, h) in one for one in found for h, r, t in one if which[0] in (r, "all"))
    counts = dataset.manifest["import"]
    assert counts["read"] == counts["kept"] + sum(counts["dropped"].values())
    given = load(
        [("a", "r1", "b"), ("b", "r1", "c")],
        test=[("b", "r1", "a"), ("a", "r1", "c")],
        undirected=which,
    )
    assert rows(given, "test") == [("a", "r1", "c"), ("c", "r1", "a")]


def ogb_folder(load, typed):
    """Node 29 has no edge. Returns the folder, and the test split as it was published."""
    random, splits = np.random.default_rng(0), {}

    def write(name, text):
        load.file(f"ogb/{name}.csv.gz", gzip.compress(text.encode()))

    for name, count in ("train", 200), ("valid", 9), ("test", 12):
        split = {x: random.integers(29, size=count) for x in ("head", "tail")}
        split["relation"] = random.integers(3, size=count)
        if name != "train":
            split |= {x: random.integers(30, size=(count, 20)) for x in ("head_neg", "tail_neg")}
        if typed:
            split |= {"head_type": ["drug"] * count, "tail_type": ["gene"] * count}
        torch.save(split, content := io.BytesIO(), _use_new_zipfile_serialization=typed)
        load.file(f"ogb/split/random/{name}.pt", content.getvalue())
        splits[name] = split
    write(
        *(("raw/num-node-dict", "drug,gene\n30,30\n") if typed else ("raw/num-node-list", "30\n"))
    )
    for name in ("drug_entidx2name", "gene_entidx2name") if typed else ("nodeidx2entityid",):
        write(f"mapping/{name}", "idx,name\n" + "".join(f"{i},Q{i}\n" for i in range(30)))
    write(
        f"mapping/{'relidx2relname' if typed else 'reltype2relid'}", "idx,name\n0,P0\n1,P1\n2,P2\n"
    )
    return load.folder / "ogb", splits["test"]


@pytest.mark.parametrize("typed", [False, True])
def test_ogb_folders_with_their_splits_and_candidates(load, typed):
    folder, test = ogb_folder(load, typed)
    dataset = load(folder)
    published = zip(test["head"], test["relation"], test["tail"], strict=True)
    assert rows(dataset, "test") == sorted({(f"Q{h}", f"P{r}", f"Q{t}") for h, r, t in published})
    entities, given = table(dataset, "entities"), table(dataset, "candidates/test.parquet")
    for side, kind in ("head", "drug"), ("tail", "gene"):
        ids = np.array(given[f"{side}_candidates"].to_pylist())
        assert entities["name"].take(ids.ravel()).to_pylist() == [
            f"Q{x}" for x in test[f"{side}_neg"].flat
        ]
        assert not typed or set(entities["type"].take(ids.ravel()).to_pylist()) == {kind}


def test_ogb_raw_edges_and_a_pickle_with_code(load):
    class Trap:
        def __reduce__(self):
            return open, (str(load.folder / "ran"), "w")

    files = {"edge": "0,1\n1,2\n", "edge_reltype": "4\n0\n", "num-node-list": "3\n"}
    for name, text in files.items():
        load.file(f"ogb/raw/{name}.csv.gz", gzip.compress(text.encode()))
    assert rows(load(load.folder / "ogb")) == [("0", "4", "1"), ("1", "0", "2")]
    torch.save({"head": Trap()}, load.file("ogb/split/time/train.pt", b""))
    with pytest.raises(UserError, match="more than arrays"):
        load(load.folder / "ogb")
    assert not (load.folder / "ran").exists()


def test_a_mark_of_negation_is_read_wherever_it_stands(load):
    true, false = TRIPLES[:200], TRIPLES[200:]
    records = [dict(zip(("subject", "predicate", "object"), x, strict=True)) for x in TRIPLES]
    records[200:] = [{**x, "negated": True} for x in records[200:]]
    marked = [(*x, "") for x in true] + [(*x, 1) for x in false]
    text = lines(marked, ",", "subject,predicate,object,negated")
    labelled = lines([(*x, 1) for x in marked], ",", "subject,predicate,object,negated,label")
    for dataset in (
        load.text("".join(json.dumps(x) + "\n" for x in records), "in.jsonl"),
        load.text(text),
        load.text(text, truth_column="negated"),
        load.text(labelled),
    ):
        assert rows(dataset) == true
        assert len(table(dataset, FALSE_TRIPLES)) == len(false)


def test_a_named_column_has_no_role_that_its_name_denies(load):
    signed = [(*x, (-1) ** at) for at, x in enumerate(TRIPLES)]
    assert rows(load.text(lines(signed, ",", "head,relation,tail,sign"))) == TRIPLES
    for name, value in ("stars", lambda at: at % 5), ("source_type", lambda at: "ab"[at % 2]):
        text = lines(with_third(NUMBERED, value), ",", f"source,target,{name}")
        assert "as pairs alone" in load.refusal(text)
    assert "no column 'itme'" in load.refusal(lines(PAIRS, ",", "user,item"), columns="user,itme")


def test_a_side_file_is_not_mistaken(load):
    load.file("a/graph.tsv", tsv(TRIPLES[:100]))
    assert rows(load(load.file("a/node_node.tsv", tsv(TRIPLES[100:])).parent)) == TRIPLES
    labels = tsv((f"e{at}", f"Name {at}") for at in range(40))
    with pytest.raises(UserError, match="--labels"):
        load(load.file("a/x.tsv", labels).parent)
