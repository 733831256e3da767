"""Negatives stay uniform when a parked partition shows only a run of its rows."""

import numpy as np

from distkge.data.dataset import Dataset
from distkge.models import ComplEx
from distkge.options import JobOptions
from distkge.parallel.directory import LENGTH, SIZE, SKIP, Directory, subrounds
from distkge.parallel.group import Group
from distkge.parallel.hubs import NO_HUBS
from distkge.parallel.schedule import Partitioning
from distkge.sampling.routing import route
from distkge.training.unsaved import fresh_trainer


def test_runs_of_parked_rows_give_a_uniform_draw(graph):
    layout, random = Partitioning(61, 1, 6, sample=3), np.random.default_rng(0)
    with fresh_trainer(Dataset(graph), ComplEx, {}, JobOptions(), Group()) as trainer:
        negatives, counts = trainer.sampler._negatives, np.zeros(61)
    for key in range(4000):
        directory = Directory.parked(layout, (1, 4), random.integers(1 << 62, size=6))
        ids = np.zeros((1, 1, 2, 4), np.int32)
        negatives.draw(ids, directory, None, key, 0)
        np.add.at(counts, ids.ravel(), 1)
        rows, _ = route(ids, directory, NO_HUBS, 0, 1, range(layout.rows, layout.rows))
        assert rows.max() < layout.rows
        assert len(np.unique(rows)) == len(np.unique(ids))
    assert np.abs(counts / counts.mean() - 1).max() < 0.17  # about 3.5 standard deviations


def test_the_rows_of_a_partition_visit_in_turn_from_a_random_start():
    layout, starts = Partitioning(61, 2, 4, sample=2), set()
    for epoch in range(200):
        shown = np.zeros((layout.partitions, layout.capacity), int)
        for index, subround in enumerate(subrounds(layout, 0, epoch, 3)):
            entries = subround.directory.entries[:, [SKIP, LENGTH, SIZE]]
            for counts, (skip, length, size) in zip(shown, entries, strict=True):
                counts[(skip + np.arange(length)) % size] += 1
                assert np.ptp(counts[:size]) <= 1
            if not index:
                starts |= set(map(tuple, np.argwhere(shown * (entries[:, 1:2] == 2)).tolist()))
    assert len(starts) == 61
