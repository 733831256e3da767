"""The GPU path. Without a card, its objective is traced whole and its step runs on shapes alone."""

import pytest
import torch
from graphs import QUICK, TORCHRUN, finish, flags, functions_of, random_graph, start
from recording import BASE, assert_replays, record_all
from torch._subclasses.fake_tensor import FakeTensorMode

import distkge
from distkge.catalog import MODELS
from distkge.data.dataset import Dataset
from distkge.kernels import reference
from distkge.models.registry import BUILT_IN, build_model
from distkge.parallel.group import Group
from distkge.parallel.launch import launch
from distkge.sampling.batches import Batch
from distkge.sampling.shape import BatchShape
from distkge.training.defaults import choose
from distkge.training.objective import objective
from distkge.training.task import Task

CASES = {name: {"model": name} for name in MODELS} | {
    "logistic": {"loss": "logistic", "reciprocal": False},
    "margin": {"model": "transe", "distance": "l2", "loss": "margin"},
    "all entities": {"negatives": "all", "relation_prediction": 0.5},
    "by degree": {"degree_negatives": 0.5},
    "own negatives": {"model": "rotate", "own_negatives": 0.5, "anchor_negative": True},
}
SMOOTH = {
    "optimizer": "sgd",
    "lr": 0.5,
    "relation_lr": 0.5,
}  # Adagrad would magnify bf16's rounding


@pytest.mark.parametrize(
    "case", [*CASES.values(), {"loss": "reconstruction", "dropout": 0.1}], ids=str
)
def test_the_objective_compiles_as_one_graph_around_the_triton_kernels(graph, case):
    pytest.importorskip("triton")
    from distkge.kernels import gpu

    kind = BUILT_IN[case.get("model", "complex")]
    options = choose({**BASE, **case}, kind, Dataset(graph))
    model, shape = build_model(kind, options), BatchShape.of(options, 4, 1)
    task = Task(model, options, shape, gpu, Group(), 61, 700)
    groups, edges, negatives = (shape.chunks, 2), shape.chunk_size, shape.negatives
    sizes = {
        "anchors": (*groups, edges, model.dim),
        "negatives" if negatives else "resident": (*groups, negatives, 6) if negatives else (62, 6),
        "relations": (*shape.relation_ids, model.relation_width),
    } | ({"all_relations": (8, 6)} if shape.with_all_relations else {})
    torch.compiler.reset()
    with FakeTensorMode(allow_non_fake_inputs=True):  # a model's parameters
        ids = torch.zeros(shape.entity_ids, dtype=torch.int32)
        relation_ids = torch.zeros(shape.relation_ids, dtype=torch.int32).flatten()
        known = torch.zeros(*groups, edges, negatives).bool() if options.mask == "known" else None
        log_weights = torch.zeros(*groups, negatives) if negatives else None
        weights = torch.zeros(shape.chunks, edges)
        batch = Batch(shape, ids, ids, relation_ids, relation_ids, weights, known, log_weights)
        rows = {name: torch.zeros(size, requires_grad=True) for name, size in sizes.items()}
        compiled = torch.compile(objective, fullgraph=True, backend="aot_eager")
        loss = compiled(task, batch, rows, torch.zeros(62, dtype=torch.int32), 62)
        gradients = torch.autograd.grad(loss, list(rows.values()))
    assert [tuple(g.shape) for g in gradients] == list(sizes.values())


def interpret(folder):
    from distkge import kernels
    from distkge.kernels import gpu

    kernels.for_device = lambda *_: gpu
    small = {"batch_size": 32, "chunk_size": 16}
    for case in {}, {"model": "rotate"}, {"model": "transh", "tile_size": 8}, {"negatives": "all"}:
        assert_replays(folder, record_all(folder, {"": {**case, **small, **SMOOTH}})[""])


def test_training_on_the_triton_kernels_in_the_interpreter(tmp_path, monkeypatch):
    if pytest.importorskip("triton").__version__.startswith("3.6."):
        pytest.skip("the interpreter of Triton 3.6 fails beside NumPy 2.4")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    distkge.prepare(random_graph(9, 2, 40), tmp_path, holdout=0)
    launch(f"{__name__}:interpret", {"folder": tmp_path}, 1)


def test_both_backends_have_every_function_of_the_reference():
    pytest.importorskip("triton")
    from distkge.kernels import cpu, gpu

    assert functions_of(gpu) == functions_of(cpu) < set(dir(reference))


@pytest.mark.gpu
class TestOnACard:
    @pytest.mark.parametrize("compile", [False, True])
    @pytest.mark.parametrize("name", CASES)
    def test_a_graphed_step_matches_the_naive_formulas(self, graph, name, compile):
        torch.compiler.reset()
        case = {**CASES[name], **SMOOTH, "compile": compile}
        assert_replays(graph, record_all(graph, {"": case}, device="cuda")[""], tolerance=1e-2)

    @pytest.mark.parametrize("workers", [2, 3])
    def test_several_ranks_match_one_process(self, graph, workers):
        """Over NCCL with a card each, and over gloo where they share one."""
        cases = {"gloo": {}, "exact": CASES["all entities"], "parked": {"partitions": 6 * workers}}
        cases = {name: {**case, **SMOOTH} for name, case in cases.items()}
        for recording in record_all(graph, cases, workers, device="cuda").values():
            assert_replays(graph, recording, tolerance=1e-2)

    def test_nccl_at_one_rank_trains_and_ranks_as_the_cpu_does(self, graph, tmp_path):
        options = flags(**{**QUICK, "device": "cuda", "epochs": 20, "dim": 32})
        train = "-m", "distkge", "train", graph, "--out", tmp_path, *options
        finish(start(*TORCHRUN, "--standalone", *train))
        on_gpu, on_cpu = (distkge.load(tmp_path, device=d).evaluate() for d in ("cuda", "cpu"))
        assert on_gpu["mrr"] == pytest.approx(on_cpu["mrr"], abs=1e-3) and on_gpu["mrr"] > 0.3
