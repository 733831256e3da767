"""The plan of a GPU's memory, which needs no card to work out."""

from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from cards import plan_for

from distkge.data.sizes import PRESETS
from distkge.parallel.group import Group
from distkge.support.errors import UserError
from distkge.training import plan as planning

STEP = {"dim": 100, "batch_size": 50_000, "negatives": 1000, "optimizer": "row-adagrad"}


@pytest.fixture
def plan(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(planning, "free_memory", lambda: 128 * 10**9)
    entities, relations, edges = PRESETS["freebase86m"]
    sizes = {"train": edges, "valid": 0, "test": 0}
    dataset = SimpleNamespace(entities=entities, relations=relations, sizes=sizes, weighted=False)
    return lambda **job: plan_for(dataset, STEP, Group(torch.device("cuda", 0)), **job)


@pytest.mark.parametrize(("overlap", "share"), [(None, 4), (False, 2.5)])
def test_freebase_fits_in_16_gb_and_parks_in_host_memory(plan, overlap, share):
    found = plan(memory="16GB", overlap=overlap)
    layout = found.sampling.entities
    rows = layout.rows + layout.staging
    assert rows / layout.count == pytest.approx(share / layout.per_worker + 1 / 8, rel=1e-4)
    assert 4 * 101 * rows + 7e8 < found.peak <= 16e9
    assert (found.parked_in_memory, found.disk) == (layout.per_worker, 0)
    assert (
        found.sampling.subrounds == 1 < found.sampling.windows
    )  # the visitors stay for a whole round


def test_partitions_that_leave_no_room_for_staging_do_without(plan):
    assert plan(memory="28GB", partitions=8).sampling.entities.staged
    assert not plan(memory="20GB", partitions=8).sampling.entities.staged


def test_a_table_that_fits_is_not_parked(plan):
    layout = plan(memory="70GB").sampling.entities
    assert (layout.partitions, layout.sample, layout.staging) == (2, 0, 0)


def test_a_choice_of_products_is_refused_on_a_card(plan):
    with pytest.raises(UserError, match="--products is for a CPU"):
        plan(memory="80GB", products="float32")
