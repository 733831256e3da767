"""The laws of the schedule."""

from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distkge.data.synthetic import generate
from distkge.parallel.hubs import Hubs
from distkge.parallel.schedule import Partitioning, pairs, shares


@pytest.mark.parametrize("workers", [1, 2, 3, 8, 16])
@settings(max_examples=10, deadline=None, derandomize=True)
@given(
    entities=st.integers(1, 120),
    per_worker=st.sampled_from([2, 4, 6]),
    hubs=st.floats(0, 1),
    seed=st.integers(0, 2**63 - 1),
)
def test_each_edge_is_trained_once_where_its_ends_are_at_hand(
    workers, entities, per_worker, hubs, seed
):
    layout = Partitioning(entities, workers, per_worker, sample=int(per_worker > 2))
    ranks, hubs = np.random.default_rng(seed).permutation(entities), int(hubs * entities)
    heads, tails = np.indices((entities, entities)).reshape(2, -1)
    rarer, other = np.where(ranks[heads] > ranks[tails], [heads, tails], [tails, heads])
    turns = {}
    for pair in pairs(layout, seed, 0):
        on_a_device = np.isin(range(entities), [x for local in pair for x in layout.stripe(local)])
        on_a_device |= ranks < hubs
        for worker in range(workers):
            own = np.isin(range(entities), [x for ids in layout.held(worker) for x in ids])
            for bucket, turn, count in shares(layout, hubs, pair, worker):
                facts = zip((rarer, other, ranks[rarer], ranks[other]), bucket, strict=True)
                inside = np.logical_and.reduce([(r.start <= x) & (x < r.stop) for x, r in facts])
                assert on_a_device[[heads[inside], tails[inside]]].all()
                assert (own | (ranks < hubs))[rarer[inside]].all()
                if inside.any():
                    turns.setdefault(bucket, (inside, count, []))[2].append(turn)
    assert all(sorted(taken) == list(range(count)) for _, count, taken in turns.values())
    assert (sum(inside.astype(int) for inside, _, _ in turns.values()) == 1).all()


def test_the_order_varies_by_epoch_and_mostly_changes_one_slot():
    layout = Partitioning(100, 1, 12, sample=1)
    order = pairs(layout, 1, 0)
    assert pairs(layout, 1, 1) != order == pairs(layout, 1, 0) != pairs(layout, 2, 0)
    assert sorted(map(tuple, map(sorted, order))) == list(combinations(range(12), 2))
    assert np.mean([a[0] == b[0] or a[1] == b[1] for a, b in pairwise(order)]) > 0.9


@given(st.integers(1, 2**31 - 2), st.integers(1, 4096), st.floats(0, 1, exclude_max=True))
@settings(derandomize=True)
def test_an_id_lies_in_its_partition(count, partitions, share):
    layout, one = Partitioning(count, partitions, 1), int(share * count)
    assert one in layout.ids(layout.partition_of(one))


def test_hubs_are_the_highest_degrees_that_every_worker_has_room_for(tmp_path):
    dataset, layout = generate(tmp_path, 3000, 2, 20_000), Partitioning(3000, 3, 4, 5, hub_rows=100)
    degrees = np.bincount(dataset.triples("train")[:, ::2].ravel(), minlength=3000)
    found = [Hubs.of(dataset, layout, worker) for worker in range(3)]
    ranks, count = found[0].ranks, found[0].count
    assert sorted(ranks) == list(range(3000)) and (np.diff(degrees[ranks.argsort()]) <= 0).all()
    assert max(len(x.own) for x in found) == 100 and 250 < count == sum(len(x.own) for x in found)
    for worker, hubs in enumerate(found):
        assert all(layout.partition_of(one) % 3 == worker for one in hubs.own.tolist())
        assert (
            hubs.rows[ranks[hubs.own]].tolist()
            == list(range(layout.first_hub, layout.rows))[: len(hubs.own)]
        )


def test_a_third_of_a_small_graph_are_hubs(tmp_path):
    assert Hubs.of(generate(tmp_path, 3000, 2, 20_000), Partitioning(3000, 2, 2), 0).count == 1000
