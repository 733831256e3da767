"""Every format but delimited text."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from imported import random_triples, rows, tsv

from distkge.support.errors import UserError

NUMBERS = [(1, 7, 2), (2, 7, 9007199254740993), (9007199254740992, 8, 1)]
NAMED = sorted(tuple(map(str, triple)) for triple in NUMBERS)
COLUMNS = dict(
    zip(["head", "relation", "tail"], map(list, zip(*NUMBERS, strict=True)), strict=True)
)


@pytest.mark.parametrize(
    "convert",
    [
        lambda column: column,
        lambda column: column.cast(pa.string()),
        lambda column: column.cast(pa.large_string()),
        lambda column: column.cast(pa.string()).cast(pa.binary()),
        lambda column: column.cast(pa.string()).dictionary_encode(),
    ],
)
def test_parquet_of_any_column_type_equals_text(load, convert):
    columns = {name: convert(pa.array(COLUMNS[name])) for name in ("tail", "head", "relation")}
    pq.write_table(pa.table(columns | {"note": [[1], [], [2]]}), load.folder / "in.parquet")
    assert load(load.folder / "in.parquet").fingerprint == load.text(tsv(NUMBERS)).fingerprint


@pytest.mark.parametrize(
    "source",
    [
        NUMBERS,
        np.array(NUMBERS),
        pa.table(COLUMNS),
        pd.DataFrame(NUMBERS, index=[9, 4, 6]),
        pd.DataFrame(COLUMNS).astype(str).astype("category"),
        pl.DataFrame(COLUMNS).cast(pl.String),
        pl.DataFrame(COLUMNS).cast(pl.String).cast(pl.Categorical),
    ],
    ids=lambda source: type(source).__module__,
)
def test_tables_frames_and_lists(load, source):
    assert rows(load(source)) == NAMED


def test_weights_in_a_table_or_a_list(load):
    frame = pd.DataFrame({"s": ["a"], "p": ["r"], "o": ["b"], "w": [0.25]})
    assert rows(load(frame, weight_column="w")) == [("a", "r", "b", 0.25)]
    assert rows(load([("a", "r", "b", 0.25)], weight_column="4")) == [("a", "r", "b", 0.25)]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ([("a", "r", "b"), ("a", "r")], "row 2"),
        ([("a", "r", "b"), ("a", "r", float("nan"))], "row 2: the tail is empty"),
        (["abc"], "row 1"),
        ([], "empty"),
        ({"a": 1}, "cannot import a dict"),
        (pa.table(COLUMNS | {"tail": ["x", None, "y"]}), "row 2: the tail is empty"),
        (pa.table(COLUMNS | {"tail": [1.0, 2.0, 3.0]}), "'tail' holds double"),
        (pd.DataFrame(COLUMNS | {"tail": [1, "x", 2]}), "strings"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tables_are_refused(load, source, cause):
    with pytest.raises(UserError, match=cause):
        load(source)


def test_a_damaged_parquet_file_is_refused(load):
    assert "damaged" in load.refusal(b"PAR1 and no more", "in.parquet")


@pytest.mark.parametrize("parts", [1, 17])
def test_spark_folders(load, parts):
    triples = random_triples(500, 80)
    whole = pa.table(list(zip(*triples, strict=True)), names=["_c0", "_c1", "_c2"])
    for name in ("_SUCCESS", ".part-0.parquet.crc", "_temporary/0/part-0.csv", "README.md"):
        load.file(f"in/{name}", "not\ttriples")
    load.file("in/part-none.csv", "")
    pq.write_table(whole[:0], load.folder / "in/part-empty.parquet")
    for part in range(parts):
        pq.write_table(whole[part::parts], load.folder / f"in/part-{part}.snappy.parquet")
    assert (
        load(load.folder / "in", holdout=0.2).fingerprint == load(triples, holdout=0.2).fingerprint
    )


def test_json_lines_keep_numbers_as_written(load):
    text = '{"s": 1e3, "p": "r", "o": 1000, "x": [1]}\n\n{"o": true, "p": "r", "s": "caf\\u00e9"}'
    assert rows(load.text(text, "in.jsonl")) == [("1e3", "r", "1000"), ("café", "r", "true")]
    arrays = "".join(json.dumps(triple) + "\n" for triple in NUMBERS)
    assert rows(load.text(arrays, "in.ndjson")) == NAMED


@pytest.mark.parametrize(
    "bad",
    [
        '{"s": "a", "p": "r"}',
        '{"s": "a", "p": "r", "o": null}',
        '{"s": "a", "p": "r", "o": ["b"]}',
        '{"s": "a", "p": "r", "o": "\\ud800"}',
        '{"s": "a", ',
        "[" * 5000,
        "7",
    ],
    ids=lambda line: line[:40],
)
def test_a_bad_json_line_is_named_or_skipped(load, bad):
    text = '{"s": "a", "p": "r", "o": "b"}\n' + bad
    assert "in.jsonl, line 2:" in load.refusal(text, "in.jsonl")
    assert load.text(text, "in.jsonl", bad_lines="skip").manifest["import"]["read"] == 2


def test_unknown_json_keys_need_naming(load):
    text = '{"by": "r", "of": "a", "with": "b"}'
    assert "--columns" in load.refusal(text, "in.jsonl")
    assert rows(load.text(text, "in.jsonl", columns="of,by,with")) == [("a", "r", "b")]


def test_sif_lists_several_targets_on_a_line(load):
    dataset = load.text("a pp b c\nlonely\n\nb  pd a\n", "in.sif")
    assert rows(dataset) == [("a", "pp", "b"), ("a", "pp", "c"), ("b", "pd", "a")]
    assert dataset.manifest["import"]["dropped"] == {"blank": 1, "nodes with no edge": 1}
    assert rows(load.text("a a\tbinds to\tb b\t\n", "in.sif")) == [("a a", "binds to", "b b")]
    assert "line 2" in load.refusal("a pp b\na pp\n", "in.sif")


def test_openke_is_head_tail_relation(load):
    load.file("in/entity2id.txt", "3\r\nNew York\t2\r\n007\t0\r\nb\t1\r\n")
    load.file("in/relation2id.txt", "2\nnear 0\nsees 1\n")
    load.file("in/test2id.txt", "1\n1 0 0\n")
    load.file("in/type_constrain.txt", "2\n0 1 2\n")
    load.file("in/train2id.txt", "2\n0 2 1\n2\t1\t0\n")
    dataset = load(load.folder / "in")
    assert rows(dataset) == [("007", "sees", "New York"), ("New York", "near", "b")]
    assert rows(dataset, "test") == [("b", "near", "007")]
    for text, cause in [("2\n0 2 1\n0 3 1\n", "line 3: .* no id '3'"), ("2\n0 2 1\n", "counts 2")]:
        load.file("in/train2id.txt", text)
        with pytest.raises(UserError, match=cause):
            load(load.folder / "in")


def test_ntriples_drop_and_count_literals(load):
    text = "<http://e.test/a.b#c> <http://e.test/p> _:n1 .\n"
    text += '_:n1 <http://e.test/q> "x \\" . y"@en .\n# end'
    dataset = load.text(text, "in.nt")
    assert rows(dataset) == [("http://e.test/a.b#c", "http://e.test/p", "_:n1")]
    assert dataset.manifest["import"]["dropped"] == {"literals": 1}
    assert "no edges" in load.refusal('<e:a> <e:p> "only a literal" .\n', "in.nt")


@pytest.mark.parametrize("bad", ["<e:a> <e:p> <e:b>", "<e:a b> <e:p> <e:b> .", "<a> <e:p> <e:b> ."])
def test_bad_ntriples_are_named_or_skipped(load, bad):
    text = f"<e:a> <e:p> <e:c> .\n{bad}\n<e:c> <e:p> <e:d> .\n"
    assert "in.nt, line 2: syntax error" in load.refusal(text, "in.nt")
    assert load.text(text, "in.nt", bad_lines="skip").sizes["train"] == 2


def test_nquads_merge_their_graphs(load):
    text = "<e:a> <e:p> <e:b> <e:g1> .\n<e:a> <e:p> <e:b> <e:g2> .\n"
    assert rows(load.text(text, "in.nq")) == [("e:a", "e:p", "e:b")]


def test_turtle_names_anonymous_nodes_the_same_each_time(load):
    text = "@prefix : <e:> .\n:a :p <#b>, [ :q _:c ] ; :n 7 .\n"
    dataset = load.text(text, "in.ttl")
    assert (dataset.entities, dataset.sizes["train"]) == (4, 3)
    assert ("e:a", "e:p", "#b") in rows(dataset)
    assert load.text(text, "other.txt", input_format="turtle").fingerprint == dataset.fingerprint
    assert "line 3" in load.refusal(text + "x:a :p :b .\n", "in.ttl")
