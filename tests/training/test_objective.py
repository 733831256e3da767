"""Every model, loss and aid against the naive formulas, through real training steps."""

import itertools
from types import SimpleNamespace

import naive
import numpy as np
import pytest
import torch
from graphs import assert_same_model, random_graph
from recording import OWN, assert_replays, record_all

import distkge
from distkge.catalog import MODELS
from distkge.data.dataset import Dataset
from distkge.kernels.cpu import bfloat16
from distkge.models import bilinear, distance
from distkge.models.losses import LOSSES, MASKED
from distkge.models.registry import BUILT_IN
from distkge.optim import OPTIMIZERS
from distkge.options import JobOptions, TrainOptions
from distkge.parallel import budget
from distkge.parallel.group import Group
from distkge.sampling.shape import BatchShape
from distkge.training.steps import autograd as step
from distkge.training.steps import fused
from distkge.training.steps.fused import FusedStep
from distkge.training.unsaved import fresh_trainer

VARIANTS = [{"model": name} for name in MODELS]
VARIANTS += [{"model": "transe", "distance": kind} for kind in ("l1", "l2")]
VARIANTS += [{"model": "transh", "distance": "l1"}, {"model": "rotate", "distance": "l2"}]
SAMPLED = [name for name in LOSSES if name != "reconstruction"]
SMALL = {"batch_size": 24, "chunk_size": 8, "optimizer": "sgd"}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Weighted, and dense enough for negatives to be targets and known edges."""
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("tiny")
    rows = [(*triple, f"{random.uniform(0.2, 2):.2f}") for triple in random_graph(9, 3, 50)]
    (folder / "edges.csv").write_text("".join(",".join(row) + "\n" for row in rows))
    options = {"columns": "1,2,3", "weight_column": "4", "header": "no", "holdout": 0}
    return distkge.prepare(folder / "edges.csv", folder / "dataset", **options).folder.path


def check(folder, **case):
    tiled = {"tile_size": 4} if BUILT_IN[case.get("model", "complex")].is_tiled() else {}
    assert_replays(folder, record_all(folder, {"": {**SMALL, **tiled, **case}})[""])


def test_every_model_class_is_in_the_catalog():
    classes = (x for module in (bilinear, distance) for x in vars(module).values())
    made = {
        x.__name__.lower() for x in classes if isinstance(x, type) and getattr(x, "formula", "")
    }
    assert made == set(MODELS)


def test_the_fused_step_refuses_an_option_that_it_has_not_heard_of(tiny):
    with fresh_trainer(Dataset(tiny), BUILT_IN["complex"], {}, JobOptions(), Group()) as trainer:
        assert "step: fused in" in trainer.plan.describe()
        vars(trainer.task.options)["novelty"] = 0.5
        assert FusedStep.obstacle(trainer.task) == "--novelty 0.5"


def test_the_fused_step_gives_the_same_bits_on_several_threads(tiny, tmp_path, capsys):
    for threads in 1, 3:
        distkge.train(
            tiny, tmp_path / str(threads), **SMALL, epochs=3, threads=threads, device="cpu"
        )
    assert capsys.readouterr().err.count("step: fused in float32\n") == 2
    assert_same_model(tmp_path / "1", tmp_path / "3")


@pytest.mark.parametrize("loss", SAMPLED)
@pytest.mark.parametrize("variant", VARIANTS, ids=lambda v: "-".join(v.values()))
def test_models_and_losses(tiny, variant, loss):
    check(tiny, **variant, **OWN, loss=loss, margin=2.0, temperature=0.7, negative_weight=3.0)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("case", [{"reciprocal": False}, {"negatives": "all", "loss": "softmax"}])
def test_head_queries_and_the_exact_softmax(tiny, model, case):
    check(tiny, model=model, regularizer="n3", regularization=0.1, **case)


@pytest.mark.parametrize(
    "case",
    [
        *({"optimizer": name} for name in OPTIMIZERS),
        {"plain": True},
        *({"tile_size": 2, "loss": loss, "model": "transe"} for loss in SAMPLED),  # not fused
        {"tile_size": 2, "model": "rotate"},
        {"tile_size": 2},
        {"plain": True, "model": "rotate"},
        {"mask": "known"},
        {"mask": "target", "model": "transe"},
        {"correction": False},
        {"degree_negatives": 0.8},
        {"own_negatives": 0.0, "anchor_negative": False},
        {"own_negatives": 0.0, "degree_negatives": 0.8, "loss": "logistic"},
        {"own_negatives": 1.0, "model": "rescal", "negatives": 20},
        {"frequency_weights": True},
        {"loss": "self-adversarial", "temperature": 0.0},
        {"regularizer": "l2", "regularization": 0.1},
        {"model": "rescal", "regularizer": "dura", "regularization": 0.1, "reciprocal": False},
        {"model": "complex", "relation_prediction": 0.5, "reciprocal": False},
        *(
            {"model": name, "relation_prediction": 0.5}
            for name in ("distmult", "complex", "transe")
        ),
        {"lr_decay": "linear"},
        {"batch_size": 1, "negatives": 1},
        {"batch_size": 23, "chunk_size": 5, "optimizer": "adam"},
    ],
    ids=str,
)
def test_options(tiny, case):
    check(tiny, **case)


@pytest.mark.parametrize("model", [name for name in MODELS if name != "tucker"])
@pytest.mark.parametrize("reciprocal", [False, True])
@pytest.mark.parametrize("shape", [(2, 1, 1), (66, 9, 65), (200, 23, 130)], ids=str)
def test_the_fused_step_on_awkward_shapes(tiny, monkeypatch, model, reciprocal, shape):
    monkeypatch.delattr(step.AutogradStep, "__call__")
    case = dict(zip(("dim", "chunk_size", "negatives"), shape, strict=True))
    case["regularization"] = 0.0 if BUILT_IN[model].defines("transform") else 0.1
    check(tiny, model=model, reciprocal=reciprocal, **case, init_scale=0.2)


@pytest.mark.parametrize("model", ["complex", "rotate", "rescal", "transh"])
@pytest.mark.parametrize("chunk_size", [23, 64])
def test_a_chunk_that_is_cut_among_threads(tiny, monkeypatch, model, chunk_size):
    monkeypatch.setattr(fused, "_slices", lambda task: 4)
    check(tiny, **OWN, model=model, batch_size=2 * chunk_size, chunk_size=chunk_size, mask="known")


@pytest.mark.parametrize(
    ("threads", "chunks", "slices"), [(1, 1, 1), (2, 1, 2), (2, 8, 1), (2, 3, 2), (64, 8, 8)]
)
def test_chunks_are_cut_so_that_no_thread_idles(monkeypatch, threads, chunks, slices):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    shape = BatchShape(chunks, 1000, 1, 1000, 0, 1000 * chunks, 2, 5, False, False)
    assert fused._slices(SimpleNamespace(shape=shape)) == slices


@pytest.mark.parametrize("model", ["rescal", "transh", "transr", "transd"])
def test_the_general_step_of_a_tiled_model(tiny, monkeypatch, model):
    monkeypatch.setattr("distkge.training.steps.fused.MOST_SCORES", 0)
    check(tiny, model=model, **OWN)


@pytest.mark.parametrize("model", ["complex", "transe", "rescal", "transh"])
def test_bfloat16_products_differ_by_their_rounding_alone(tiny, model):
    case = {**SMALL, **OWN, "model": model, "dim": 34, "negatives": 19, "init_scale": 0.2}
    case |= {"distance": "l2"} if model == "transe" else {}
    found = record_all(tiny, {x: {**case, "products": x} for x in ("bfloat16", "float32")})
    assert_replays(tiny, found["bfloat16"], tolerance=2e-3)
    assert found["bfloat16"]["after"] != found["float32"]["after"]


@pytest.mark.parametrize(
    ("gain", "given", "job", "products"),
    [
        (4, {}, {}, "bfloat16"),
        (1, {}, {}, "float32"),
        (4, {}, {"products": "float32"}, "float32"),
        (4, {"negatives": 8}, {}, "float32"),
        (4, {"model": "rotate"}, {}, "float32"),
    ],
)
def test_bfloat16_is_chosen_where_it_is_faster(tiny, monkeypatch, gain, given, job, products):
    monkeypatch.setattr(bfloat16, "BY_MKL", True)
    monkeypatch.setattr(bfloat16, "gain", lambda: gain)
    monkeypatch.setattr(bfloat16, "is_faster", bfloat16.is_faster.__wrapped__)
    given = {"dim": 200, "negatives": 128, "chunk_size": 128, "batch_size": 128} | given
    kind, job = BUILT_IN[given.get("model", "complex")], JobOptions(**job)
    with fresh_trainer(Dataset(tiny), kind, given, job, Group()) as trainer:
        assert trainer.plan.describe().endswith(f"step: fused in {products}")


def test_slices_and_blocks_change_nothing(tiny, monkeypatch):
    monkeypatch.setattr(budget, "HOST_WORKSPACES", (4000,))
    check(tiny, model="rescal")
    check(tiny, negatives="all", model="transd", loss="softmax")


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("reciprocal", [False, True])
def test_reconstruction_matches_the_dense_sum_in_expectation(tmp_path, model, reciprocal):
    dataset = distkge.prepare(random_graph(9, 3, 50), tmp_path / "dataset", holdout=0)
    case = {"model": model, "loss": "reconstruction", "reciprocal": reciprocal, "margin": 1.0}
    case |= {"lr": 1e-30, "relation_lr": 1e-30, "regularization": 0.0}  # the model stays put
    case |= {"epochs": 150, "negatives": 64, "chunk_size": 4, "tile_size": 1}
    found = record_all(dataset.folder.path, {"": case})[""]
    options, graph = TrainOptions(**found["options"]), naive.Graph(dataset)
    entities, relations, *core = (torch.tensor(x, dtype=torch.float64) for x in found["before"])
    dense, relations = 0, relations @ core[0] if core else relations
    for h, r, t in itertools.product(range(9), range(len(relations)), range(9)):
        edge = (h, r, t) if r < 3 else (t, r - 3, h)
        cell = naive.score(options, entities[h], relations[r], entities[t])
        dense += (cell.item() - (edge in graph.train)) ** 2
    losses = np.array([rank["loss"] for (rank,) in found["steps"]])
    error = losses.mean() - dense / len(graph.train) / (1 + reciprocal)
    assert abs(error) < 4 * losses.std() / len(losses) ** 0.5 < 0.06 * losses.mean()


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("signs", list(itertools.product([-1, 1], repeat=2)))
def test_losses_are_finite_at_huge_scores(loss, signs):
    positive = torch.tensor([1e4 * signs[0]], requires_grad=True)
    rivals = torch.tensor([[1e4 * signs[1], -1e4, MASKED]], requires_grad=True)
    negatives = SimpleNamespace(
        parts=lambda: [(part, torch.zeros(())) for part in rivals.split([1, 2], -1)],
        log_total=lambda: rivals.logsumexp(-1),
        squares=lambda: rivals[:, :2].square().mean(-1),
    )
    options = TrainOptions(loss=loss, margin=1.0)
    value = LOSSES[loss](positive, negatives, options)
    assert all(g.isfinite().all() for g in torch.autograd.grad(value, [positive, rivals]))
    if loss != "reconstruction":
        wanted = naive.loss(options, positive[0].double(), rivals[0, :2].double(), torch.ones(2))
        assert value.item() == pytest.approx(wanted.item(), rel=1e-6, abs=1e-3)


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda v: "-".join(v.values()))
def test_gradients_are_finite_at_zero_distance(tiny, variant):
    case = {**SMALL, **variant, "init_scale": 1e-46, "regularization": 0.1}  # rounds to zero
    found = record_all(tiny, {"": case})[""]
    assert not np.any(found["before"][0])
    assert all(np.isfinite(sums).all() for sums in found["gradient_sums"])


@pytest.mark.parametrize("model", ["complex", "transe", "rotate"])
def test_the_fused_steps_dropout_has_the_right_gradient_and_rate(tiny, model):
    given = {
        **SMALL,
        **OWN,
        "model": model,
        "loss": "softmax",
        "dim": 6,
        "init_scale": 0.4,
        "dropout": 0.3,
    }
    given |= {
        "regularization": 0.1,
        "negatives": 5,
        "distance": None if model == "complex" else "l2",
    }
    with fresh_trainer(
        Dataset(tiny), BUILT_IN[model], {k: v for k, v in given.items() if v}, JobOptions(), Group()
    ) as trainer:
        batch, fused = next(trainer.blocks()).batches[0], trainer.step
        assert float((fused._keeps == 0).float().mean()) == pytest.approx(
            0.3, abs=1e-3
        ) and fused._keeps.mean() == pytest.approx(1)

        def loss(seed=0):
            torch.manual_seed(seed)
            return fused(batch)

        assert float(loss(1)[0]) != float(loss()[0])
        for name, table in trainer.tables.items():
            ((rows, gradients),) = loss()[1][name]
            direction = 1e-3 * torch.randn(
                table.values.shape, generator=torch.Generator().manual_seed(1)
            )
            slope = float((direction[rows] * gradients)[rows >= 0].sum())
            table.values += direction
            above = float(loss()[0])
            table.values -= 2 * direction
            assert (above - float(loss()[0])) / 2 == pytest.approx(slope, rel=0.02, abs=1e-4)
            table.values += direction
