"""The dataset that an import writes, and the folder that it writes to."""

import hashlib
import os
import random
import shutil
import signal
import subprocess
import sys
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st
from imported import random_triples, rows, table, tsv

from distkge.data import writer
from distkge.data.dataset import Dataset
from distkge.data.hashing import hash_names
from distkge.importing.options import ImportOptions
from distkge.importing.pipeline import naming
from distkge.importing.pipeline.arrays import sort_order
from distkge.importing.pipeline.dealing import deal
from distkge.importing.prepare import input_fingerprint, prepare
from distkge.importing.readers import files
from distkge.support.errors import UserError
from distkge.support.storage import Location, claim

GRAPH = random_triples(6000, 1000)
quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def test_the_result_is_the_same_for_any_cut_order_threads_and_memory(load, monkeypatch):
    draw = random.Random(0)
    weighted = [(*triple, draw.random() * 10 ** draw.randint(-6, 6)) for triple in GRAPH[:2000] * 3]
    options = {"holdout": 0.2, "weight_column": "4"}
    whole = load.text(tsv(weighted), **options)

    draw.shuffle(weighted)
    for part in range(7):
        load.file(f"in/{part}.tsv", tsv(weighted[part::7]))
    monkeypatch.setattr(files, "BLOCK_CHARACTERS", 4000)
    for threads in (1, 3):
        monkeypatch.setattr(pa, "cpu_count", lambda threads=threads: threads)
        cut = load(load.folder / "in", memory="400KB", **options)
        assert cut.fingerprint == whole.fingerprint
        assert cut.manifest["files"] == whole.manifest["files"]
    assert load.text(tsv(weighted[1:]), **options).fingerprint != whole.fingerprint


def test_row_groups_are_grid_cells_and_the_tables_agree_with_the_edges(load, monkeypatch):
    for name, value in {"CELL": 500, "GROUP": 300}.items():
        monkeypatch.setattr(writer, f"{name}_EDGES", value)
    monkeypatch.setattr(writer, "FILE_ROWS", 600)
    monkeypatch.setattr(writer, "GROUP_NAMES", 128)
    dataset = load(GRAPH, memory="1MB")
    assert rows(dataset) == sorted(GRAPH)

    bounds = [dataset.entities * stripe // 4 for stripe in range(1, 4)]
    cells = []
    for cell in dataset.cells("train"):
        stripes = np.searchsorted(bounds, dataset.read(cell).triples[:, [0, 2]], side="right")
        assert len(np.unique(stripes, axis=0)) == 1 and cell.size <= 300
        cells.append(tuple(stripes[0]))
    assert cells == sorted(cells) and len(set(cells)) == 16

    entities = table(dataset, "entities").to_pydict()
    degrees = Counter(name for head, _, tail in GRAPH for name in (head, tail))
    assert dict(zip(entities["name"], entities["degree"], strict=True)) == degrees
    relations = dataset.relation_rows.to_pydict()
    assert dict(zip(*relations.values(), strict=True)) == Counter(triple[1] for triple in GRAPH)
    for name, described in dataset.manifest["files"].items():
        assert hashlib.sha256((dataset.folder / name).read()).hexdigest() == described["sha256"]


def test_names_with_equal_hashes_stay_apart(load, monkeypatch):
    monkeypatch.setattr(naming, "hash_names", lambda names: hash_names(names) & np.uint64(7 << 61))
    dataset = load(GRAPH)
    assert rows(dataset) == sorted(GRAPH)
    assert dataset.fingerprint == load(GRAPH[::-1]).fingerprint


@quick
@given(st.lists(st.text(max_size=40), min_size=1))
def test_hashes_match_their_definition(names):
    def reference(data):
        state = len(data) * 0x9E3779B97F4A7C15 % 2**64
        for at in range(0, max(len(data), 1), 8):
            state ^= int.from_bytes(data[at : at + 8], "little")
            state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
            state ^= state >> 31
        return state

    hashes = hash_names(pa.array(["before", *names], pa.large_string())[1:])
    assert hashes.tolist() == [reference(name.encode()) for name in names]


@quick
@given(st.lists(st.tuples(*[st.sampled_from([0, 1, 2, 2**31 - 1])] * 4), min_size=1))
def test_rows_sort_whether_or_not_they_fit_one_word(values):
    order = sort_order(*np.array(values, np.int32).T)
    assert [values[at] for at in order] == sorted(values)


@quick
@given(st.lists(st.integers(0, 1000), min_size=1, max_size=300))
def test_dealing_is_a_permutation(degrees):
    assert sorted(deal(np.array(degrees))) == list(range(len(degrees)))


@pytest.mark.parametrize("parts", [2, 4, 6, 16])
def test_partitions_have_equal_degree_despite_hubs(parts):
    degrees = np.random.default_rng(0).permutation(5 + 8000 // np.arange(1, 15_001) ** 0.6)
    by_id = degrees[np.argsort(deal(degrees.astype(np.int64)))]
    totals = [piece.sum() for piece in np.array_split(by_id, parts)]
    assert max(totals) < 1.02 * np.mean(totals)


@pytest.mark.parametrize(("limit", "what"), [("ENTITIES", "entities"), ("RELATIONS", "relations")])
def test_limits_on_counts(load, monkeypatch, limit, what):
    monkeypatch.setattr(naming, f"MAX_{limit}", 3)
    with pytest.raises(UserError, match=f"more than 3 {what}"):
        load(GRAPH)


def test_too_little_memory_names_enough(load):
    with pytest.raises(UserError, match="give --memory 1MB"):
        load(GRAPH, memory="20KB")


def test_the_input_fingerprint_follows_bytes_and_options(load):
    file = load.file("in.tsv", tsv(GRAPH))
    before = input_fingerprint(file, ImportOptions())
    copy = shutil.copy(file, load.folder / "copy.tsv")
    os.utime(copy, (0, 0))
    assert input_fingerprint(copy, ImportOptions(memory="1GB")) == before
    assert input_fingerprint(file, ImportOptions(holdout=0.3)) != before
    assert input_fingerprint(file, ImportOptions(test=str(copy))) != before
    assert input_fingerprint(load.file("in.tsv", tsv(GRAPH[::-1]))) != before
    assert input_fingerprint([("ab", "c", "d")]) != input_fingerprint([("a", "bc", "d")])


def test_a_finished_dataset_is_returned_or_protected(tmp_path, capsys):
    first = prepare(GRAPH, tmp_path)
    assert prepare(GRAPH, tmp_path).manifest == first.manifest
    assert "already prepared" in capsys.readouterr().err
    with pytest.raises(UserError, match="other input"):
        prepare(GRAPH[1:], tmp_path)
    assert Dataset(tmp_path).manifest == first.manifest


def test_other_folders_are_left_alone(load):
    file = load.file("mine/train/part-00000.parquet", "precious")
    with pytest.raises(UserError, match="not empty"):
        prepare(GRAPH, load.folder / "mine")
    assert file.read_text() == "precious"


def test_two_imports_cannot_share_a_folder(tmp_path):
    claim(Location.of(tmp_path), "dataset")
    with FileLock(tmp_path / ".lock"), pytest.raises(UserError, match="another import"):
        prepare(GRAPH, tmp_path)


def test_a_dataset_inside_its_input_folder_is_not_input(load):
    load.file("in/edges.tsv", tsv(GRAPH))
    made = prepare(load.folder / "in", load.folder / "in/dataset")
    assert input_fingerprint(load.folder / "in") == made.manifest["input"]


def test_a_killed_import_is_not_accepted_and_runs_again(load):
    file, out = load.file("in.tsv", tsv(GRAPH)), load.folder / "out"
    script = (
        "import os, sys; from distkge.data import writer; from distkge.importing import prepare\n"
        "writer.DatasetWriter.entities = lambda *_: os.kill(os.getpid(), 9)\n"
        "prepare.prepare(*sys.argv[1:])"
    )
    assert subprocess.run([sys.executable, "-c", script, file, out]).returncode == -signal.SIGKILL
    assert (out / "valid/part-00000.parquet").exists()
    with pytest.raises(UserError, match="not a finished"):
        Dataset(out)
    with pytest.raises(UserError, match="did not finish"):
        load(out)
    assert prepare(file, out, ImportOptions(holdout=0)).fingerprint == load(file).fingerprint
    assert not list((out / "valid").iterdir())


def test_input_and_output_on_another_file_system(load):
    root = Location.of(f"memory://{load.folder.name}")
    (root / "in/a.tsv").write(tsv(GRAPH[:100]).encode())
    (root / "in/b.tsv").write(tsv(GRAPH[100:]).encode())
    for number, source in enumerate([f"{root}/in", f"{root}/in/*.tsv"]):
        assert rows(prepare(source, f"{root}/{number}", ImportOptions(holdout=0))) == sorted(GRAPH)
    root.remove()


def test_missing_input_and_paths_that_look_like_names_or_globs(load, monkeypatch):
    monkeypatch.chdir(load.folder)
    for source, cause in [
        ("nothing.tsv", "no such file"),
        ("*.tsv", "no files"),
        ("uml", "'umls'"),
    ]:
        with pytest.raises(UserError, match=cause):
            load(source)
    assert load("demo").entities > 1000
    for name in ("demo", "umls", "graph [1].tsv"):
        load.file(name, "a\tr\tb\n")
        assert load(name).entities == 2
