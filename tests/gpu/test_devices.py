"""Choosing, budgeting and setting up a card, against mocked ones."""

import gc
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from cards import GB, card, plan_for
from graphs import QUICK

import distkge
from distkge import api, kernels
from distkge.data.dataset import Dataset
from distkge.kernels import reference
from distkge.kernels.cpu import comparators, elementwise, ranking, rows, softmax
from distkge.parallel import budget, devices, pinning
from distkge.parallel.group import CPU, Group
from distkge.support import console
from distkge.training.steps import cuda_graph, fused

CUDA = torch.device("cuda", 0)


@pytest.fixture
def working(monkeypatch):
    """A card on which torch and the kernels work, as long as a test does not break them."""
    arange = torch.arange
    monkeypatch.setattr(torch, "arange", lambda *x, device, **k: arange(*x, **k))
    monkeypatch.setattr(kernels, "for_device", lambda *_: reference)
    for cached in devices.probe, console._say_first:
        cached.cache_clear()
    yield
    devices.probe.cache_clear()


@pytest.mark.parametrize("capability", [(7, 0), (7, 5), (8, 0), (8, 6), (9, 0)])
def test_a_working_card_is_taken(working, capability):
    with card(12, capability):
        assert devices.pick_device("auto") == devices.pick_device("cuda") == CUDA
        assert devices.pick_device("cpu") == CPU


@pytest.mark.parametrize(
    ("broken", "capability", "cause", "plain_works"),
    [
        ((torch, "arange"), (7, 0), "torch cannot run on cuda:0 (no kernel image)", False),
        ((reference, "count_higher"), (8, 6), "our kernels cannot run on cuda:0 (no kernel", True),
        ((reference, "cubes"), (6, 1), "Triton does not support sm_61", True),
    ],
)
def test_a_card_that_fails_its_probe(working, capsys, broken, capability, cause, plain_works):
    with (
        card(12, capability),
        mock.patch.object(*broken, side_effect=RuntimeError("no kernel image\nmore")),
    ):
        assert devices.pick_device("auto") == CPU
        assert cause in capsys.readouterr().err
        with pytest.raises(distkge.UserError) as refusal:
            devices.pick_device("cuda")
        assert cause in str(refusal.value)
        assert devices.pick_device("auto", plain=True) == (CUDA if plain_works else CPU)


@pytest.mark.parametrize("gigabytes", [6, 12, 16, 24, 80])
@pytest.mark.parametrize("workers", [1, 2, 4])
def test_a_small_graph_fits_however_many_workers_share_the_card(graph, capsys, gigabytes, workers):
    with card(gigabytes):
        plan = plan_for(Dataset(graph), {}, Group(CUDA, 0, (0,) * workers))
    assert plan.step.kind is cuda_graph.CudaGraphStep
    assert plan.peak < GB and not plan.sampling.entities.sample
    assert ("share a card" in capsys.readouterr().err) == (workers > 1)


def test_the_callers_tensors_are_not_free_memory():
    with card(12, reserved=9 * GB, allocated=8 * GB):
        assert budget.budget(None, Group(CUDA)) == pytest.approx(0.9 * 3.6 * GB)


def test_a_cards_memory_is_not_the_imports():
    assert api._sorted({"memory": "70GB", "device": "cpu"})[-1].memory == "70GB"
    with card(80):
        *_, job, importing = api._sorted({"memory": "70GB"})
    assert (job.memory, importing.memory) == ("70GB", None)


@pytest.mark.parametrize("switch", ["neither", "older", "newer"])
def test_tf32_leaves_either_switch_as_it_was(switch):
    matmul = torch.backends.cuda.matmul
    with devices.tf32():  # puts back what this test sets
        torch.set_float32_matmul_precision("medium" if switch == "older" else "highest")
        if switch == "newer":
            matmul.fp32_precision = "tf32"
        before = matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision
        with devices.tf32():
            assert matmul.allow_tf32
        assert before == (matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision)
        if switch == "older":
            assert torch.get_float32_matmul_precision() == "medium"


def test_no_garbage_is_collected_during_a_capture():
    freed = []

    class Cycle:
        def __del__(self):
            freed.append(gc.isenabled())

    def litter():
        one = Cycle()
        one.itself = one

    litter()
    with cuda_graph._no_collection():
        assert len(freed) == 1
        litter()
        assert [[] for _ in range(100_000)] and len(freed) == 1
    assert gc.isenabled()


def test_a_refusal_to_pin_memory_is_survived(capsys):
    values, runtime = torch.ones(3), SimpleNamespace(cudaHostRegister=lambda *_: 2)
    refused = mock.Mock(side_effect=RuntimeError("CUDA error: out of memory"))
    console._say_first.cache_clear()
    with (
        mock.patch.multiple(torch.cuda, cudart=lambda: runtime, device=mock.MagicMock()),
        mock.patch.object(torch, "ones", refused),
        mock.patch.object(torch.Tensor, "pin_memory", refused),
    ):
        assert not pinning.pin_in_place(values)
        assert pinning.pinned(values, CUDA) is values
    assert capsys.readouterr().err.count("cannot be locked") == 1


@pytest.mark.parametrize("model", ["complex", "rotate"])
def test_plain_runs_no_kernel(graph, tmp_path, monkeypatch, model):
    tuned = distkge.train(graph, tmp_path / "tuned", **QUICK, model=model).evaluate(baseline=True)
    for module in comparators, elementwise, ranking, rows, softmax, fused:
        monkeypatch.delattr(module, "launch")
    run = distkge.train(graph, tmp_path / "run", **QUICK, model=model, plain=True)
    assert run.predict(head="e1", relation="r0") and run.score([("e1", "r0", "e2")]).size
    found = distkge.load(tmp_path / "tuned", plain=True).evaluate(baseline=True)
    assert found == tuned
