"""Parked rows behave as one plain array, however the copies behind the compute are timed."""

import errno
import os
import random
import threading
import time
from contextlib import closing
from dataclasses import replace
from itertools import chain, pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from distkge.parallel.directory import BASE, LENGTH, SIZE, SKIP, START, subrounds
from distkge.parallel.group import Group
from distkge.parallel.hubs import NONE
from distkge.parallel.schedule import Partitioning
from distkge.tables.parking import Parking
from distkge.tables.spec import TableSpec
from distkge.tables.table import Table

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Watched(Parking):
    """Calls `before(moved rows, is it behind the compute)` as each copy starts."""

    before = staticmethod(lambda rows, behind: None)

    def read(self, run, area):
        self.before(run.rows, threading.current_thread() is not threading.main_thread())
        super().read(run, area)

    def write(self, run, area):
        self.before(run.rows, threading.current_thread() is not threading.main_thread())
        super().write(run, area)


def filled(layout, widths, in_memory=0, device="cpu", hubs=NONE):
    optimizer = {0: "sgd", 1: "row-adagrad", widths[0]: "adagrad"}[widths[1]]
    spec = TableSpec(layout, widths[0], optimizer, 0, None, range(layout.rows, layout.rows))
    group, parking = (
        Group(torch.device(device)),
        Watched(layout, widths, in_memory, None, device == "cuda"),
    )
    whole = torch.arange(layout.count * sum(widths), dtype=torch.float32, device=device)
    plain = [part.clone() for part in whole.view(layout.count, -1).split(list(widths), 1)]
    table = Table(spec, group, parking, hubs)
    table.fill(lambda span, part: plain[part][span.start : span.stop])
    return table, parking, plain


def epoch_of(layout, epoch=0, in_a_round=1):
    return pairwise(chain(subrounds(layout, 0, epoch, in_a_round), [None]))


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    count=st.integers(8, 70),
    places=st.sampled_from([4, 6, 8]),
    visitors=st.integers(1, 9),
    state=st.integers(0, 2),
    in_memory=st.integers(0, 4),
    in_a_round=st.integers(1, 2),
    staged=st.sampled_from([True, True, False]),
    seed=st.integers(0, 1000),
)
def test_every_row_is_its_latest_value(
    device, count, places, visitors, state, in_memory, in_a_round, staged, seed
):
    layout, chance = Partitioning(count, 1, places, visitors, staged=staged), random.Random(seed)
    hubs = np.arange(seed % 5, count, 5)[:3]
    layout = replace(layout, hub_rows=3)
    table, parking, plain = filled(layout, (2, state), in_memory, device, hubs)
    parking.before = lambda _, behind: behind and chance.random() < 0.2 and time.sleep(0.0005)
    acts = random.Random(seed)
    with closing(table):
        for subround, upcoming in chain(*(epoch_of(layout, e, in_a_round) for e in (0, 1))):
            if acts.random() < 0.1:  # a subround with no edges is never held
                continue
            table.hold(subround, upcoming)
            entries = subround.directory.entries[:, [START, SIZE, BASE, SKIP, LENGTH]]
            ids = np.concatenate(
                [a + (skip + np.arange(n)) % size for a, size, _, skip, n in entries]
            )
            rows = np.concatenate([base + np.arange(n) for _, _, base, _, n in entries])
            ids, rows = (x[~np.isin(ids, hubs)] for x in (ids, rows))
            ids, rows = (
                np.append(ids, hubs),
                np.append(rows, layout.first_hub + np.arange(len(hubs))),
            )
            for here, truth in zip((table.values, table.state), plain, strict=True):
                assert torch.equal(here[rows], truth[ids])
                here[rows] += 1
                truth[ids] += 1
            span, part, act = acts.choice(table.spans()), acts.randrange(2), acts.random()
            truth = plain[part][span.start : span.stop]
            if act < 0.3:  # as a save does
                assert torch.equal(table.read(span, part), truth)


def test_the_compute_goes_on_while_the_parking_is_stalled():
    layout = Partitioning(600, 1, 6, 10, staged=True)
    table, parking, _ = filled(layout, (4, 4))
    (first, second), (_, third) = list(epoch_of(layout))[:2]
    assert len(set(second.pair) - set(first.pair)) == 1
    with closing(table):
        table.hold(first, second)
        table._cache._copier.wait()
        free, finished = threading.Event(), []
        parking.before = lambda *_: finished.append(free.wait(10))
        table.hold(second, third)
        assert not finished
        free.set()
        table._cache._copier.wait()
        assert finished and all(finished)


def test_nearly_all_rows_of_an_epoch_move_behind_the_compute():
    layout, moved = Partitioning(1200, 1, 12, 5, staged=True), {True: [], False: []}
    table, parking, _ = filled(layout, (1, 1))
    parking.before = lambda rows, behind: moved[behind].extend(rows)
    with closing(table):
        for subround, upcoming in epoch_of(layout):
            table.hold(subround, upcoming)
    assert len(moved[True]) > 10 * len(moved[False]) > 0


def test_a_disk_that_fills_behind_the_compute_stops_the_run(monkeypatch):
    layout = Partitioning(600, 1, 6, 10, staged=True)
    table, _, _ = filled(layout, (4, 4))
    write = os.pwrite

    def full(*arguments):
        if threading.current_thread() is threading.main_thread():
            return write(*arguments)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwrite", full)
    with closing(table), pytest.raises(OSError, match=r"No space left.*--scratch"):
        for subround, upcoming in epoch_of(layout):
            table.hold(subround, upcoming)
