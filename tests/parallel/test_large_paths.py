"""Paths that only large graphs take, reached by making their limits small."""

import os
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from graphs import finish, flags, random_graph, start
from recording import _record_all, assert_replays, chunks_of

import distkge
from distkge.data import writer
from distkge.data.dataset import Dataset
from distkge.data.synthetic import generate
from distkge.options import JobOptions
from distkge.parallel.join import join
from distkge.parallel.launch import launch

CASES = {
    "whole": {},
    "parked": {"partitions": 12},
    "overlapped": {"partitions": 12, "overlap": True},
}


def record_in_small_pieces(folder):
    from distkge.parallel import hubs
    from distkge.sampling import plan, windows
    from distkge.tables import spec

    spec.PIECE_FLOATS = 24
    windows.LEAST_SLICES, hubs.HUB_SHARE = 3, 0.3
    plan.HOST_SIZES, windows.CACHED_EDGES = (10, 64, 1), 0
    return _record_all(folder, CASES, "cpu")


@pytest.fixture(scope="module")
def gridded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gridded")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "CELL_EDGES", 16)
        assert len(distkge.prepare(random_graph(61, 4, 900), folder, holdout=0).cells("train")) > 30
    return folder, launch(f"{__name__}:record_in_small_pieces", {"folder": folder}, 2)


@pytest.mark.parametrize("case", CASES)
def test_many_cells_windows_and_pieces(gridded, case):
    folder, recordings = gridded
    steps = recordings[case]["steps"]
    trained = Counter(tuple(e) for step in steps for edges, _ in chunks_of(step) for e in edges)
    assert trained == dict.fromkeys(map(tuple, Dataset(folder).triples("train").tolist()), 1)
    assert_replays(folder, recordings[case])


def exchange_growing_messages(nodes):
    os.environ["LOCAL_RANK"] = str(int(os.environ["RANK"]) - nodes[int(os.environ["RANK"])])
    random, under_way, right = np.random.default_rng(0), [], []

    def values(turn, source, target):
        return torch.arange(sizes[turn, source, target]) + 100 * turn + 10 * source + target

    with join(JobOptions(device="cpu")) as group:
        sizes = (
            random.integers(3, size=(40, 3, 3)) * (1.35 ** np.arange(40)).astype(int)[:, None, None]
        )
        for turn in range(40):
            going = [values(turn, group.rank, peer) for peer in range(3)]
            coming = [values(turn, peer, group.rank) for peer in range(3)]
            landing = torch.empty_like(expected := torch.cat(coming))
            wait = group.exchange(
                torch.cat(going), [*map(len, going)], landing, [*map(len, coming)]
            )
            under_way.append((wait, landing, expected))
            while len(under_way) > (turn + group.rank) % 6 * (turn < 39):  # ranks wait at odd times
                wait, landing, expected = under_way.pop(0)
                wait()
                right.append(torch.equal(landing, expected))
        afar = 8 * sum(sizes[:, group.rank, x].sum() for x in range(3) if x not in group.node)
        counted = group.bytes_between_nodes == afar
        return group.gather([type(group.host).__name__, sum(right), bool(counted)])


@pytest.mark.parametrize("nodes", [[0, 0, 0], [0, 0, 2]])
def test_shared_memory_within_a_node_and_gloo_between_nodes(nodes):
    found = launch(f"{__name__}:exchange_growing_messages", {"nodes": nodes}, 3)
    assert found == [["SharedMemory", 40, True]] * 3


@pytest.mark.parametrize("memory", ["4GB", "900MB"])
def test_measured_memory_is_within_the_plan(tmp_path, memory):
    generate(tmp_path / "graph", 300_000, 10, 100_000, valid=200, test=200)
    code = "import sys, distkge.cli as c, distkge.support.machine as m\n"
    code += "import distkge.training.trainer as t\n"
    code += "make = t.make_plan\nt.make_plan = lambda *x: print((p := make(*x)).peak) or p\n"
    code += "c.main(sys.argv[1:]); print(m.peak_memory())"
    options = flags(
        dim=128, epochs=1, negatives=16, batch_size=4096, memory=memory, device="cpu", threads=1
    )
    train = "train", tmp_path / "graph", "--out", tmp_path / "run", *options
    for _ in range(2):  # the compiler's memory is not in the plan
        out, err = finish(
            start(sys.executable, "-c", code, *train[:3], tmp_path / str(_), *options)
        )
        if "compiling" not in err:
            break
    planned, measured = map(int, out.split())
    assert planned / 2 < measured <= planned and (", 2 partitions" in err) == (memory == "4GB")
