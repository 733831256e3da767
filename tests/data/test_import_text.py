"""Delimited text as people and spreadsheets write it."""

import bz2
import csv
import gzip
import io
import itertools

import pyarrow as pa
import pytest
from imported import random_triples, rows, table, tsv

from distkge.importing.readers import files

CLEAN = [("a", "likes", "b"), ("b", "likes", "c"), ("c", "sees", "a")]


@pytest.mark.parametrize("delimiter", ["\t", ",", " "])
def test_names_stay_as_written(load, delimiter):
    pairs = ["NaN null", "NA None", "007 7", "1e3 1000", "true True"]
    pairs.append("9007199254740993 9007199254740992")
    triples = [(pair.split()[0], "r", pair.split()[1]) for pair in pairs]
    dataset = load.text(tsv(triples).replace("\t", delimiter))
    assert rows(dataset) == sorted(triples)
    assert dataset.entities == 12


def test_quotes_commas_and_hashes_are_text_between_tabs(load):
    triples = [
        ('"Tall Tom', "plays", '12" disc'),
        ("Oak Hill", "near", "Elm, Upper"),
        ("#1 hit", "by", "C#"),
        ('"Heroes"', "is not", "Heroes"),
        ('"opens', "and", 'closes"'),
        ("a,b,c", "d;e;f", "g\\th"),
    ]
    assert rows(load.text(tsv(triples))) == sorted(triples)


def test_csv_from_windows(load):
    dataset = load.text('\ufefffrom,kind,to\r\n"Elm, Upper",near,"The ""Pit"""')
    assert rows(dataset) == [("Elm, Upper", "near", 'The "Pit"')]


@pytest.mark.parametrize("delimiter", ["\t", ",", ";", "|", " "])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_what_a_csv_writer_writes_comes_back(load, delimiter, quoting):
    triples = [*CLEAN, ("Zoë M", "in", 'The "Pit"'), ("c", "sees", "b")]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(triples)
    assert rows(load.text(text.getvalue())) == sorted(triples)


def test_quotes_can_be_kept(load):
    assert rows(load.text('"a"\t"r"\t"b, c"\n', quotes="no")) == [('"a"', '"r"', '"b, c"')]


@pytest.mark.parametrize(
    "text",
    [
        "a\tlikes\tb\nb\tlikes\tc\nc\tsees\ta",
        "a, likes, b\nb , likes,  c\nc, sees, a \n",
        "a likes b\n  b   likes c \nc sees a\n",
        "\n\na,likes,b\n,,\n\nb,likes,c\n \nc,sees,a\n\n",
        "a\tlikes\tb\rb\tlikes\tc\rc\tsees\ta\r",
        "a,likes,b,,\nb,likes,c,,\nc,sees,a,,\n",
        ",a,likes,b\n,b,likes,c\n,c,sees,a\n",
        "My own graph\n\nhead\trelation\ttail\na\tlikes\tb\nb\tlikes\tc\nc\tsees\ta\n",
        "Graph, second draft, 2024\nhead,relation,tail\na,likes,b\nb,likes,c\nc,sees,a\n",
        "sep=;\ns;p;o\na;likes;b\nb;likes;c\nc;sees;a\n",
        "h,r,t\na,likes,b\n\ufeffh,r,t\nb,likes,c\nc,sees,a\n",
        "person,relation,thing\na,likes,b\nb,likes,c\nc,sees,a\n",
        "source,subject,predicate,object\nweb,a,likes,b\nweb,b,likes,c\n,c,sees,a\n",
    ],
)
def test_untidy_files_equal_the_clean_one(load, text):
    dataset = load.text(text)
    assert rows(dataset) == CLEAN
    counts = dataset.manifest["import"]
    assert counts["read"] == len(text.splitlines()) == 3 + sum(counts["dropped"].values())


@pytest.mark.parametrize(
    ("names", "delimiter"),
    [("head relation tail", "\t"), ("Subject Predicate Object", ";"), ("SOURCE TYPE TARGET", ",")],
)
def test_known_headers_are_read_by_name_in_any_order(load, names, delimiter):
    for order in itertools.permutations(range(3)):
        lines = [[row[at] for at in order] for row in [names.split(), *CLEAN]]
        assert rows(load.text(tsv(lines).replace("\t", delimiter))) == CLEAN


@pytest.mark.parametrize("columns", ["who,does,what", "WHO, Does, what", "3,2,4", "who,2,4"])
def test_columns_by_name_or_position(load, columns):
    text = "year,does,who,what\n1999,likes,a,b\n2001,likes,b,c\n2002,sees,c,a\n"
    assert rows(load.text(text, columns=columns)) == CLEAN


def test_positions_do_not_eat_the_first_triple(load):
    assert rows(load.text("a,b,likes\nb,c,likes\nc,a,sees\n", columns="1,3,2")) == CLEAN


def test_an_unknown_header_is_warned_of_and_can_be_named(load, capsys):
    triples = random_triples(100, 30)
    text = tsv([("drug", "effect", "disease"), *triples])
    assert load.text(text).sizes["train"] == len(triples) + 1
    assert "--header yes" in capsys.readouterr().err
    assert rows(load.text(text, header="yes")) == sorted(triples)
    assert rows(load.text("s\tp\to\n", header="no")) == [("s", "p", "o")]


def test_parts_without_the_header_follow_the_first(load):
    load.file("in/xaa", "source,target,type\na,b,likes\n")
    load.file("in/xab", "b,c,likes\nc,a,sees\n")
    assert rows(load(load.folder / "in")) == CLEAN


@pytest.mark.parametrize(
    ("text", "options", "parts"),
    [
        (",a,b,c\n0,x,p,y\n", {}, ["'a'", "'c'", "--columns"]),
        ("source,target,score\na,b,1\n", {}, ["'score'", "--columns"]),
        ("head,head,relation,tail\na,b,r,c\n", {}, ["two columns 'head'"]),
        ("a,b,c\nx,p,y\n", {"columns": "a,b,d"}, ["no column"]),
        ("a,r,b\n", {"columns": "1"}, ["HEAD,RELATION,TAIL"]),
        ("a,r,b\n", {"columns": "1,1,2"}, ["different"]),
        ("a,r,b\nhead,relation,tail\nb,r,c\n", {}, ["--header no"]),
        ('a,r,b\n"c,r,d\ne,r,f\n', {}, ["line 2", "--quotes no"]),
        ('a,r,"two\nlines"\nc,r\n', {}, ["line 3"]),
        ("a\tr\t" + "x" * 65_537, {}, ["line 1", "65,536"]),
        ("", {}, ["empty"]),
        ("head,relation,tail\n", {}, ["no edges"]),
        ("a\tr\tb\nZoë\tr\tb\n".encode("cp1252"), {}, ["line 2", "--encoding"]),
        ("a\tr\tb\n".encode("utf-16"), {}, ["--encoding"]),
        ("a\tr\tb\n".encode("utf-16-le"), {}, ["--encoding"]),
        ("a\tr\tb\n", {"encoding": "hex"}, ["--encoding"]),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", {}, ["Git LFS"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals_name_their_cause(load, text, options, parts):
    message = load.refusal(text, **options)
    assert all(part in message for part in parts), message


@pytest.mark.parametrize("bad", ["x\ty", "x\t\ty", "x", "x\tr\ty\tz"])
def test_a_malformed_line_is_named_or_skipped_and_counted(load, bad):
    text = f"a\tr\tb\n{bad}\nb\tr\tc\n"
    assert "in.txt, line 2:" in load.refusal(text)
    dataset = load.text(text, bad_lines="skip")
    assert (dataset.sizes["train"], dataset.manifest["import"]["dropped"]) == (2, {"malformed": 1})


def test_lines_are_counted_across_blocks(load, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_CHARACTERS", 64)
    text = "".join(f'e{i},r,"two\nlines {i}"\n\n' for i in range(100))
    assert rows(load.text(text)) == sorted((f"e{i}", "r", f"two\nlines {i}") for i in range(100))
    assert "line 301:" in load.refusal(text + "x,y\n")


def test_an_endless_line_is_refused(load, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_CHARACTERS", 64)
    monkeypatch.setattr(files, "MAX_LINE_CHARACTERS", 1000)
    assert "line 2: longer than" in load.refusal("a\tr\tb\n" + "x" * 5000)


def test_head_tail_relation_order_is_questioned(load):
    triples = [(f"h{i}", f"t{i % 900}", f"r{i % 4}") for i in range(1000)]
    message = load.refusal(tsv(triples))
    assert "--columns 1,3,2" in message and "--columns 1,2,3" in message
    assert load.text(tsv(triples), columns="1,3,2").relations == 4
    assert load.text(tsv(triples), columns="1,2,3").relations == 900


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_named_encoding(load, encoding):
    dataset = load.text("Zoë\tr\tcafé\r\n".encode(encoding), encoding=encoding)
    assert rows(dataset) == [("Zoë", "r", "café")]


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [("gz", gzip.compress), ("bz2", bz2.compress), ("zst", lambda b: pa.compress(b, "zstd", True))],
)
def test_compressed_files_whole_joined_and_cut_off(load, suffix, compress):
    triples = random_triples(2000, 300)
    packed = compress(tsv(triples[:900]).encode()) + compress(tsv(triples[900:]).encode())
    assert rows(load.text(packed, f"in.tsv.{suffix}")) == sorted(triples)
    for lost in (3, 500):
        assert "cut off" in load.refusal(packed[:-lost], f"in.tsv.{suffix}")


def test_weights_of_repeats_add_up(load):
    dataset = load.text("s,p,o,w\na,r,b,0.5\nb,r,c,0\na,r,b,2e0\n", weight_column="w")
    assert dataset.weighted
    assert rows(dataset) == [("a", "r", "b", 2.5), ("b", "r", "c", 0.0)]
    counted = load.text("a,r,b\nb,r,c\na,r,b\n", duplicates="sum")
    assert rows(counted) == [("a", "r", "b", 2.0), ("b", "r", "c", 1.0)]


@pytest.mark.parametrize("weight", ["-1", "nan", "", "inf", "1e60", "heavy", "1,5"])
def test_a_bad_weight_names_its_line(load, weight):
    message = load.refusal(f"a\tr\tb\t1\nb\tr\tc\t{weight}\n", weight_column="4")
    assert "line 2: the weight" in message


def test_identity_is_type_and_name(load):
    dataset = load.text("user,1,buys,item,1\n", type_columns="1,4")
    entities = table(dataset, "entities").to_pylist()
    assert sorted((row["type"], row["name"]) for row in entities) == [("item", "1"), ("user", "1")]
    assert entities[dataset.triples("train")[0, 0]]["type"] == "user"
    assert dataset.manifest["types"] == ["item", "user"]


def test_types_from_a_prefix(load):
    text = "Drug::1\ttreats\tIll::1\nDrug::1\tbinds\tGene::a::b\nGene::2\tbinds\tGene::a::b\n"
    dataset = load.text(text, type_separator="::")
    types = {row["name"]: row["type"] for row in table(dataset, "entities").to_pylist()}
    assert types == {"Drug::1": "Drug", "Ill::1": "Ill", "Gene::a::b": "Gene", "Gene::2": "Gene"}
    assert dataset.relation_rows.to_pylist() == [
        {"name": "binds", "edges": 2, "head_types": ["Drug", "Gene"], "tail_types": ["Gene"]},
        {"name": "treats", "edges": 1, "head_types": ["Drug"], "tail_types": ["Ill"]},
    ]
    assert "line 4: 'x' has no type" in load.refusal(text + "x\tr\tIll::1\n", type_separator="::")


def test_the_summary_shows_triples_and_accounts_for_every_row(load, capsys):
    load.text("head,relation,tail\na,knows,b\n\na,knows,b\nb,Knows,c\n")
    said = capsys.readouterr().err
    assert "('a', 'knows', 'b')" in said
    assert "5 rows read = 2 triples kept + 1 blank + 1 header or title + 1 repeats" in said
    assert "'Knows' and 'knows' are kept as two relations" in said
