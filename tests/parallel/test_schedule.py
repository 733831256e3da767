"""The laws of the bucket schedule."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distkge.parallel.schedule import Partitioning, rounds

every_count = pytest.mark.parametrize("workers", range(1, 17))
quick = settings(max_examples=8, deadline=None, derandomize=True)
choices = given(
    entities=st.integers(1, 300),
    places=st.sampled_from([2, 4, 6]),
    overlap=st.booleans(),
    seed=st.integers(0, 2**63 - 1),
)


def schedule(workers, entities, places, overlap, seed):
    layout = Partitioning(entities, workers, places, overlap=overlap and places > 2 and workers > 1)
    return layout, [list(rounds(layout, seed, epoch)) for epoch in (0, 1)]


@every_count
@quick
@choices
def test_each_edge_is_trained_once_by_a_worker_that_holds_its_ends(
    workers, entities, places, overlap, seed
):
    layout, (epoch, _) = schedule(workers, entities, places, overlap, seed)
    assert len(epoch) == layout.rounds
    trained = np.zeros((entities, entities), int)
    for round_ in epoch:
        for worker in range(workers):
            held = {one for p in round_.partitions(worker) for one in layout.ids(p)}
            for heads, tails in round_.buckets(worker, layout):
                assert held.issuperset([*heads, *tails])
                trained[heads.start : heads.stop, tails.start : tails.stop] += 1
    assert (trained == 1).all()


@every_count
@quick
@choices
def test_a_partition_is_in_one_place_and_a_worker_sends_one_table(
    workers, entities, places, overlap, seed
):
    layout, (first, second) = schedule(workers, entities, places, overlap, seed)
    for round_ in first:
        assert sorted(round_.holdings.flat) == list(range(layout.partitions))
    sent = sum((a.holdings != b.holdings).sum(1) for a, b in pairwise([first[-1], *second]))
    assert sent.max() <= layout.partitions * (workers > 1)
    for before, round_ in pairwise(first):
        changed = before.holdings != round_.holdings
        assert changed.sum(1).max() <= places // 2
        assert (round_.moving == (changed & layout.overlap)).all()
        assert not round_.moving[:, round_.pair].any()


def test_the_order_varies_by_epoch_and_repeats_by_seed():
    def order(seed, epoch):
        return [r.holdings.tolist() for r in rounds(Partitioning(100, 4, 2), seed, epoch)]

    assert order(1, 0) == order(1, 0)
    assert order(1, 1) != order(1, 0) != order(2, 0)


@given(st.integers(1, 2**31 - 2), st.integers(1, 4096), st.floats(0, 1, exclude_max=True))
@settings(derandomize=True)
def test_an_id_lies_in_its_partition(count, partitions, share):
    layout, one = Partitioning(count, partitions, 1), int(share * count)
    assert one in layout.ids(layout.partition_of(one))
