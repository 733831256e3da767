"""What three real processes do, checked against one process and the naive formulas."""

from collections import Counter

import numpy as np
import pytest
from graphs import cli, cli_json, flags
from recording import BASE, assert_replays, chunks_of, record_all

import distkge
from distkge.data.dataset import Dataset
from distkge.parallel.schedule import Partitioning

SGD = {"optimizer": "sgd", "epochs": 2}
DRAWS = {"negatives": 600, "epochs": 40, "batch_size": 900, "chunk_size": 300}
DRAWS |= {"own_negatives": 0.0}
SAME_UPDATES = {
    "adagrad": {},
    "over gloo": {"optimizer": "row-adagrad"},
    "adam, tiles, masks": {"model": "transr", "optimizer": "adam", "tile_size": 4},
    "one row for both sides": {"model": "rotate", "reciprocal": False},
    "all entities": {"negatives": "all", "relation_prediction": 0.5, "optimizer": "sgd"},
    "all entities, transformed": {
        **{"model": "transh", "loss": "softmax", "negatives": "all", "reciprocal": False},
        "optimizer": "sgd",
    },
    "parameters of its own": {"model": "tucker", "tile_size": 4},
    "by degree": {"degree_negatives": 0.5},
    "parked": {"partitions": 18, "optimizer": "adam"},
    "parked and overlapped": {"partitions": 18, "overlap": True, "optimizer": "adam"},
    "uniform negatives": {"own_negatives": 0.0, "anchor_negative": False},
    "own negatives in tiles": {"model": "transh", "own_negatives": 0.6, "anchor_negative": True},
}
LANDING = {
    "delay": {**SGD, "delay": True},
    "delay over gloo": {**SGD, "delay": True, "overlap": True},
    "parking": {**SGD, "partitions": 12},
    "delay, parking and overlap": {**SGD, "delay": True, "partitions": 18, "overlap": True},
}
NEGATIVES = {
    "uniform": DRAWS,
    "degree": {**DRAWS, "degree_negatives": 1.0},
    "local": {**DRAWS, "epochs": 1, "local_negatives": True},
    "pool": {**DRAWS, "epochs": 3, "negative_pool": 7},
}
CASES = SAME_UPDATES | LANDING | NEGATIVES | {"bytes": {"dim": 64, "epochs": 3, "wire": "bfloat16"}}
CASES |= {"bfloat16": {**SGD, "wire": "bfloat16", "model": "transh", "loss": "softmax"}}


@pytest.fixture(scope="module")
def recorded(graph):
    return record_all(graph, CASES, workers=3)


def drawn(steps, rank):
    return [one for step in steps for _, (a, b) in step[rank]["chunks"] for one, _ in a + b]


@pytest.mark.parametrize("case", CASES)
def test_every_edge_is_trained_once_an_epoch(graph, recorded, case):
    steps, epochs = recorded[case]["steps"], recorded[case]["options"]["epochs"]
    trained = Counter(tuple(e) for step in steps for edges, _ in chunks_of(step) for e in edges)
    assert trained == dict.fromkeys(map(tuple, Dataset(graph).triples("train").tolist()), epochs)


@pytest.mark.parametrize("case", SAME_UPDATES)
def test_updates_equal_those_of_the_same_batches_in_one_process(graph, recorded, case):
    assert_replays(graph, recorded[case])


def test_rows_in_16_bits_give_nearly_those_updates_and_their_owner_keeps_32(graph, recorded):
    assert_replays(graph, recorded["bfloat16"], tolerance=3e-3)
    assert (np.array(recorded["bfloat16"]["after"][0], np.float32).view(np.int32) % 65536).all()


def test_rounds_with_no_edges_leave_every_partition_where_it_belongs(tmp_path):
    distkge.prepare([(f"h{i}", "r", f"t{i}") for i in range(12)], tmp_path, holdout=0)
    common = {"overlap": True, "epochs": 6, "optimizer": "sgd"}
    cases = {"whole": common, "parked": {**common, "partitions": 12}}
    for recording in record_all(tmp_path, cases, workers=2).values():
        assert_replays(tmp_path, recording)


@pytest.mark.parametrize("case", LANDING)
def test_every_gradient_lands_exactly_once(recorded, case):
    found = recorded[case]
    rates = found["options"]["lr"], found["options"]["relation_lr"]
    for before, after, sums, rate in zip(
        found["before"], found["after"], found["gradient_sums"], rates, strict=True
    ):
        np.testing.assert_allclose(np.subtract(before, after) / rate, sums, atol=1e-4)
        assert np.abs(sums).mean() > 1e-2


@pytest.mark.parametrize("rank", range(3))
@pytest.mark.parametrize("case", ["uniform", "degree"])
def test_each_worker_draws_from_all_entities(graph, recorded, case, rank):
    degrees = np.bincount(Dataset(graph).triples("train")[:, ::2].ravel())
    counts = np.bincount(drawn(recorded[case]["steps"], rank), minlength=61)
    chances = degrees / degrees.sum() if case == "degree" else np.full(61, 1 / 61)
    expected = counts.sum() * chances
    assert expected.min() > 400
    assert ((counts - expected) ** 2 / expected).sum() < 100  # chi-square, 60 degrees: p = 0.001


def test_local_and_pooled_negatives_are_few(recorded):
    for step in recorded["local"]["steps"]:
        assert 18 <= len(set(drawn([step], 0))) <= 22  # two partitions of six
        assert not set(drawn([step], 0)) & set(drawn([step], 1))
    pools = [set(drawn([step], 0)) for step in recorded["pool"]["steps"]]
    assert max(map(len, pools)) <= 7 < len(set().union(*pools))


def test_an_edge_is_trained_by_the_owner_of_its_rarer_end_unless_both_are_hubs(graph, recorded):
    degrees, layout = (
        np.bincount(Dataset(graph).triples("train")[:, ::2].ravel()),
        Partitioning(61, 3, 2),
    )
    least_hub, at_home = np.sort(degrees)[-(61 // 3)], {True: [], False: []}
    for step in recorded["adagrad"]["steps"]:
        for rank, done in enumerate(step):
            for head, _, tail in (edge for edges, _ in done["chunks"] for edge in edges):
                rarer = min(head, tail, key=degrees.__getitem__)
                if degrees[head] != degrees[tail] and degrees[rarer] != least_hub:
                    is_hub = bool(degrees[rarer] > least_hub)
                    at_home[is_hub].append(layout.partition_of(rarer) % 3 == rank)
    assert set(at_home[False]) == {True} and set(at_home[True]) == {True, False}


def test_the_bytes_sent_are_the_distinct_rows_of_other_workers(recorded):
    found, expected = recorded["bytes"], 0
    layouts = Partitioning(61, 3, 2), Partitioning(8, 3, 1)
    for step in found["steps"]:
        for rank, done in enumerate(step):
            edges = [edge for chunk, _ in done["chunks"] for edge in chunk]
            entities = {one for edge in edges for one in edge[::2]} | set(drawn([step], rank))
            relations = {edge[1] + side for edge in edges for side in (0, 4)}
            for ids, layout in zip((entities, relations), layouts, strict=True):
                expected += (4 * 64 + 4) * sum(layout.partition_of(x) % 3 != rank for x in ids)
    assert sum(found["bytes_sent"]) == pytest.approx(expected, rel=0.05)


def test_the_forecast_counts_the_bytes_that_are_sent(graph, recorded, capsys):
    options = flags(**{**BASE, **CASES["bytes"], "delay": True}, device="cpu")
    found = cli_json(capsys, "bench", graph, *options, "--link", "1kbit", "--nodes", 3)
    (forecast,), edges = found["forecasts"], found["graph"]["train"]
    sent = sum(recorded["bytes"]["bytes_sent"]) / 3 / edges
    assert forecast["bytes_per_edge_between_nodes"] == pytest.approx(sent, rel=0.15)
    assert forecast["seconds_per_epoch"] == pytest.approx(sent * edges / 3 / 125, rel=0.25)
    assert "cannot feed" in cli(capsys, "bench", graph, *options, "--link", "1kbit")[1]
