"""Each export, read by its real consumer."""

import csv
import hashlib
import json
import re
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from graphs import QUICK
from hypothesis import given, settings
from hypothesis import strategies as st

import distkge
from distkge.outputs import export
from distkge.outputs.escaping import as_cell, as_word


def unescaped(text):
    return re.sub(r"\\x(..)|\\u(....)", lambda m: chr(int(m[1] or m[2], 16)), text)


def read_parquet(stem):
    import duckdb

    rows = duckdb.execute("select name, embedding from read_parquet(?)", [f"{stem}.parquet"])
    return zip(*rows.fetchall(), strict=True)


def read_npy(stem):
    with open(f"{stem}.names.json") as names:
        return json.load(names), np.load(f"{stem}.npy", mmap_mode="r")


def read_safetensors(stem):
    with open(f"{stem}.names.json") as names:
        return json.load(names), safetensors.numpy.load_file(f"{stem}.safetensors")["embedding"]


def read_tsv(stem):
    with open(f"{stem}.metadata.tsv", newline="", encoding="utf-8") as file:
        names = [unescaped(name) for (name,) in csv.reader(file, "excel-tab")]
    return names, np.loadtxt(f"{stem}.tsv", np.float32, delimiter="\t", ndmin=2)


def read_word2vec(stem):
    from gensim.models import KeyedVectors

    vectors = KeyedVectors.load_word2vec_format(f"{stem}.txt")
    return list(map(unescaped, vectors.index_to_key)), vectors.vectors


@pytest.mark.parametrize("partitions", [1, 3])
@pytest.mark.parametrize("format", export.FORMATS)
def test_names_and_values_come_back_exactly(odd, tmp_path, monkeypatch, format, partitions):
    monkeypatch.setattr(export, "PIECE_FLOATS", 20)
    manifest, read = (
        odd.export(tmp_path, format, partitions=partitions),
        globals()[f"read_{format}"],
    )
    single = partitions == 1 and format != "parquet"
    stems = ["entities"] if single else [f"entities/part-{i:05}" for i in range(partitions)]
    everyone = []
    for names, values in (read(tmp_path / stem) for stem in stems):
        np.testing.assert_array_equal(values, odd.embeddings(names))
        everyone += names
    assert len(set(everyone)) == len(everyone) == 14 and "line\nend" in everyone
    for stem, reverse in [("relations", False), ("relations.reverse", True)][
        : 1 + (format != "parquet")
    ]:
        names, values = read(tmp_path / stem)
        np.testing.assert_array_equal(values, odd.relation_embeddings(names, reverse))
    on_disk = {str(f.relative_to(tmp_path)): f.read_bytes() for f in tmp_path.rglob("[!.]*.*")}
    assert json.loads(on_disk.pop("model.json")) == manifest
    sums = {name: hashlib.sha256(content).hexdigest() for name, content in on_disk.items()}
    assert sums == {name: facts["sha256"] for name, facts in manifest["files"].items()}


def test_the_parquet_schema_and_types(typed, tmp_path):
    typed.export(tmp_path / "parquet")
    table = pq.read_table(tmp_path / "parquet/entities")
    assert table.column_names == ["name", "embedding", "type"]
    assert table.schema.field("embedding").type == pa.list_(pa.float32(), 8)
    assert len(list((tmp_path / "parquet/entities").iterdir())) == 2  # the run's partitions
    typed.export(tmp_path / "tsv", "tsv")
    lines = (tmp_path / "tsv/entities.metadata.tsv").read_text().splitlines()
    assert lines[0] == "name\ttype" and {"user::1\tuser", "item::1\titem"} < set(lines)


def test_only_an_export_of_the_same_run_is_replaced(graph, trained, tmp_path):
    trained.export(tmp_path / "out", partitions=4)
    (tmp_path / "out/notes.txt").write_text("mine")
    trained.export(tmp_path / "out", partitions=2)
    assert pq.read_table(tmp_path / "out/entities").num_rows == 61
    assert (tmp_path / "out/notes.txt").read_text() == "mine"
    with pytest.raises(distkge.UserError, match="another run"):
        distkge.train(graph, tmp_path / "run", **QUICK).export(tmp_path / "out")
    with pytest.raises(distkge.UserError, match="not empty"):
        trained.export(tmp_path)


@given(st.text(min_size=1))
@settings(derandomize=True)
def test_any_name_survives_escaping(name):
    cell, word = as_cell(name), as_word(name)
    assert unescaped(cell) == unescaped(word) == name
    assert word.split() == [word] and cell.strip().splitlines() == [cell]
    assert "\t" not in cell and cell[0] not in '=@"'


def test_names_stay_text_in_the_report(odd, tmp_path):
    tags, texts = set(), []

    class Page(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.add(tag)
            assert not {"src", "href"} & dict(attributes).keys()

        def handle_data(self, data):
            texts.append(data)

    odd.report(tmp_path / "report.html")
    odd.report(tmp_path / "report.html")
    Page().feed((tmp_path / "report.html").read_text())
    assert {"svg", "table"} < tags and not {"script", "b"} & tags
    sections = {"Loss", "Validation MRR", "Scores by relation", "Patterns in the graph", "Angles"}
    assert sections | {"<script>alert(1)</script>", f"{odd.evaluate()['mrr']:.3f}"} < set(texts)
    (tmp_path / "mine.html").write_text("mine")
    with pytest.raises(distkge.UserError, match="not a distkge report"):
        odd.report(tmp_path / "mine.html")
