import subprocess
import sys
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

from distkge.data.synthetic import generate
from distkge.data.writer import Grid
from distkge.support.errors import UserError


def entity_table(dataset):
    return pa.concat_tables(dataset.entity_rows(range(dataset.entities)))


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("graph"), 100_003, 50, 1_100_000, valid=700, test=9000)


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (2, 3, 300_000), (7, 1, 50), (5000, 900, 70_000), (300_001, 4, 10)]
)
def test_sizes_degrees_and_counts_are_true(tmp_path, shape):
    entities, relations, edges = shape
    dataset = generate(tmp_path, *shape, valid=3, test=11, seed=5)
    assert list(dataset.info().values()) == [*shape, 3, 11]
    for split, size in {"train": edges, "valid": 3, "test": 11}.items():
        triples = dataset.triples(split)
        assert len(triples) == size
        assert (triples >= 0).all() and (triples < [entities, relations, entities]).all()
    train, table = dataset.triples("train"), entity_table(dataset)
    degrees = np.bincount(train[:, [0, 2]].ravel(), minlength=entities)
    np.testing.assert_array_equal(table["degree"], degrees)
    counts = np.bincount(train[:, 1], minlength=relations)
    np.testing.assert_array_equal(dataset.relation_rows["edges"], counts)
    assert len(table["name"].unique()) == entities
    assert len(dataset.relation_rows["name"].unique()) == relations


@pytest.mark.parametrize("column", [0, 1, 2])
def test_skew_matches_a_direct_draw(graph, column):
    ids, count = graph.triples("train")[:, column], (graph.entities, graph.relations)[column % 2]
    direct = (count * np.random.default_rng(0).random(len(ids)) ** 3).astype(int)
    ours, theirs = (np.sort(np.bincount(x, minlength=count))[::-1].cumsum() for x in (ids, direct))
    np.testing.assert_allclose(ours, theirs, rtol=0.03)


def test_ranges_of_ids_are_fair_partitions(graph):
    degrees = entity_table(graph)["degree"].to_numpy()
    for partitions in (2, 3, 8, 16):
        loads = np.array([part.sum() for part in np.array_split(degrees, partitions)])
        assert np.abs(loads - loads.mean()).max() < degrees.max()


def test_held_out_edges_have_the_same_hubs(graph):
    train, test = (np.bincount(graph.triples(split)[:, 0]) for split in ("train", "test"))
    assert train.argmax() == test.argmax()


def test_each_row_group_lies_in_one_cell(graph):
    grid = Grid.fitting(graph.entities, graph.sizes["train"])
    cells = [np.unique(grid.cell_of(part[:, 0], part[:, 2])) for part in graph.stream("train")]
    assert np.concatenate(cells).tolist() == list(range(len(cells))) == list(range(64))


def test_the_seed_decides_the_graph(tmp_path):
    one, same, other = (
        generate(tmp_path / str(index), 500, 9, 2000, seed=seed).triples("train")
        for index, seed in enumerate([1, 1, 2])
    )
    assert np.array_equal(one, same) and not np.array_equal(one, other)


def test_no_array_has_the_size_of_the_graph(tmp_path):
    entities, edges = 2_000_000, 5_000_000
    tracemalloc.start()
    try:
        generate(tmp_path, entities, 100, edges)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * entities


def test_a_finished_graph_is_reused_and_never_overwritten(tmp_path):
    first = generate(tmp_path, 50, 3, 200)
    written = (tmp_path / "dataset.json").stat().st_mtime_ns
    with pytest.raises(UserError, match="other input"):
        generate(tmp_path, 50, 3, 201)
    assert generate(tmp_path, 50, 3, 200).fingerprint == first.fingerprint
    assert (tmp_path / "dataset.json").stat().st_mtime_ns == written


def test_an_interrupted_graph_is_replaced(tmp_path):
    generate(tmp_path, 50, 3, 200, test=5)
    (tmp_path / "dataset.json").unlink()
    (tmp_path / "train" / "notes.txt").write_text("mine")
    assert generate(tmp_path, 60, 3, 100).sizes == {"train": 100, "valid": 0, "test": 0}
    assert not list((tmp_path / "test").iterdir())
    assert (tmp_path / "train" / "notes.txt").read_text() == "mine"


def test_a_users_folder_is_left_alone(tmp_path):
    (tmp_path / "train").write_text("mine")
    with pytest.raises(UserError, match="not empty"):
        generate(tmp_path, 50, 3, 200)
    assert (tmp_path / "train").read_text() == "mine"


@pytest.mark.parametrize("shape", [(0, 1, 1), (2**31, 1, 1), (5, 0, 1), (5, 1, 0), (5, 1, 10**12)])
def test_impossible_shapes_are_refused(tmp_path, shape):
    with pytest.raises(UserError, match="must be from"):
        generate(tmp_path / "out", *shape)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("module", "heavy"), [("sizes", "numpy"), ("synthetic", "duckdb"), ("patterns", "torch")]
)
def test_imports_stay_light(module, heavy):
    code = f"import sys, distkge.data.{module}; print({heavy!r} in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
