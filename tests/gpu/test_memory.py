"""Whole commands on mocked cards: they are accepted, and take about the memory that was planned."""

import re
import shlex
from pathlib import Path

import pytest
import safetensors.torch
import torch

pytest.importorskip("triton")

from cards import GB, metered
from graphs import cli

import distkge
from distkge.catalog import MODELS
from distkge.data.synthetic import generate
from distkge.inference.names import Names
from distkge.inference.plan import ScoringPlan
from distkge.options import LOSSES
from distkge.parallel import budget
from distkge.store.run import RunFolder
from distkge.training import trainer

SHAPES = {  # entities, relations, and the train, valid and test edges
    "umls": (135, 46, 5216, 652, 661),
    "fb15k-237": (14_541, 237, 272_115, 17_535, 20_466),
    "human-genes": (267_796, 21, 1_949_220, 9826, 10_074),
    "small": (2000, 10, 30_000, 1000, 1000),
}
CARDS = [6, 12, 80]


@pytest.fixture(scope="module")
def shaped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shaped")
    return {
        name: generate(folder / name, *sizes, valid=valid, test=test)
        for name, (*sizes, valid, test) in SHAPES.items()
    }


@pytest.fixture
def plans(monkeypatch):
    made, make = [], trainer.make_plan
    monkeypatch.setattr(trainer, "make_plan", lambda *x: made.append(make(*x)) or made[-1])
    return made


@pytest.fixture
def scoring_plans(monkeypatch):
    """What `ScoringPlan.peak` says of each set of queries that is cut into passes."""
    made, passes = [], ScoringPlan.passes

    def watched(self, directions, top=0):
        counts = torch.from_numpy(directions).unique(return_counts=True)[1]
        sizes = len(directions), len(counts)
        made.append(lambda span: self.peak(*sizes, span, top, int(counts.max())))
        return passes(self, directions, top)

    monkeypatch.setattr(ScoringPlan, "passes", watched)
    return made


def assert_as_planned(peak, planned, gigabytes):
    assert planned / 2 <= peak <= planned < gigabytes * GB - budget.CARD_OVERHEAD


def span_of(run):
    return max(map(len, RunFolder(run).rows("entities").spans()))


@pytest.mark.parametrize("gigabytes", CARDS)
@pytest.mark.parametrize("name", ["umls", "fb15k-237", "human-genes"])
def test_a_default_run(shaped, plans, tmp_path, name, gigabytes):
    with metered(gigabytes) as meter:
        distkge.train(shaped[name], tmp_path, epochs=1)
    assert_as_planned(meter.peak, plans[0].tensors, gigabytes)


@pytest.mark.parametrize("gigabytes", CARDS)
def test_the_commands_of_the_readme(plans, scoring_plans, tmp_path, monkeypatch, capsys, gigabytes):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "README.md").read_text()
    commands = re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1].splitlines()
    for words in (shlex.split(command)[1:] for command in commands):
        with metered(gigabytes) as meter:
            assert cli(capsys, *words)[0] == 0
        if words[0] == "train":
            assert_as_planned(meter.peak, max(x.tensors for x in plans), gigabytes)  # and a trial's
        elif words[0] == "predict":
            assert_as_planned(meter.peak, scoring_plans[-1](span_of(words[1])), gigabytes)
    with metered(gigabytes) as meter:
        distkge.train("demo", "second", model="rotate", epochs=1)
    assert_as_planned(meter.peak, plans[-1].tensors, gigabytes)


@pytest.mark.parametrize("model", MODELS)
def test_eval_predict_and_score(shaped, scoring_plans, tmp_path, model):
    dataset = shaped["small"]
    with metered(80):
        run = distkge.train(dataset, tmp_path, model=model, epochs=1, eval_every=0)
    names, ids = Names(dataset), dataset.triples("test")
    heads, tails = names.entities(ids[:, 0]), names.entities(ids[:, 2])
    triples = list(zip(heads, map(str, ids[:, 1]), tails, strict=True))
    calls = [
        (lambda run: run.evaluate(), True),
        (lambda run: run.predict(head="1", relation="1"), True),
        (lambda run: run.predict_many([(h, r, "?") for h, r, _ in triples], top=50), True),
        (lambda run: run.score(triples, columns="1,2,3"), False),
    ]
    for call, sweeps in calls:
        with metered(6) as meter:
            call(distkge.load(run.folder.path))
        assert_as_planned(meter.peak, scoring_plans[-1](sweeps * span_of(tmp_path)), 6)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("model", ["complex", "rescal", "transr", "rotate"])
def test_ranking_stays_within_a_small_workspace(shaped, tmp_path, monkeypatch, model, plain):
    monkeypatch.setattr(budget, "CARD_WORKSPACES", (12_000_000,))
    with metered(6):
        run = distkge.train(
            shaped["small"], tmp_path, model=model, epochs=1, eval_every=0, plain=plain
        )
    with metered(6) as meter:
        run.evaluate(limit=300 if plain else None)
    assert 2e6 < meter.peak <= 12e6


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)])
@pytest.mark.parametrize(
    "case",
    [
        *({"model": model} for model in MODELS),
        *({"loss": loss, "negatives": 1024} for loss in LOSSES),
        *({"dim": dim, "negatives": "all"} for dim in (100, 400)),
        {"dim": 400, "negatives": 2048},
        {"mask": "known", "negatives": 2048},
        {"degree_negatives": 0.5, "negatives": 2048},
        {"dim": 130, "dropout": 0.2, "relation_prediction": 1.0},
        {"model": "transh", "loss": "softmax", "negatives": "all"},
        {"model": "rotate", "plain": True},
        {"model": "transe", "distance": "l2", "loss": "self-adversarial", "negatives": 1024},
    ],
    ids=str,
)
def test_every_step_is_within_its_plan(shaped, plans, tmp_path, case, capability):
    with metered(6, capability, steps=1) as meter:
        distkge.train(shaped["small"], tmp_path, **case, batch_size=4096, epochs=1, eval_every=0)
    assert plans[0].tensors / 3 <= meter.peak <= plans[0].tensors


def test_validation_with_thousands_of_matrices_is_within_the_plan(plans, tmp_path):
    dataset = generate(tmp_path / "graph", 500, 5000, 20_000, valid=3000)
    with metered(6) as meter:
        distkge.train(dataset, tmp_path / "run", model="rescal", dim=64, epochs=1, memory="1.4GB")
    assert meter.peak <= plans[0].tensors


def test_a_step_too_large_for_the_card_is_taken_in_slices(shaped, plans, tmp_path):
    large = {"batch_size": 30_000, "negatives": 30_000, "chunk_size": 1000, "loss": "logistic"}
    with metered(6, steps=1) as meter:
        distkge.train(
            shaped["small"], tmp_path, **large, mask="target", dim=16, epochs=1, eval_every=0
        )
    assert plans[0].step.footprint.chunks < plans[0].sampling.shape.chunks
    assert meter.peak <= plans[0].tensors < 5 * GB


def test_the_fused_softmax_over_all_entities_is_not_charged_for_scores(shaped, plans, tmp_path):
    with metered(6, steps=1) as meter:
        distkge.train(
            shaped["human-genes"], tmp_path, negatives="all", dim=32, epochs=1, eval_every=0
        )
    assert meter.peak <= plans[0].tensors < 0.5 * GB


def test_launches_and_copies_of_a_step(shaped, tmp_path):
    """Counted eagerly. On a card, all but the update is one graph."""
    counts = []
    for steps in 1, 2:
        with metered(12, steps=steps) as meter:
            distkge.train(shaped["small"], tmp_path / str(steps), dim=64, epochs=1, eval_every=0)
        counts.append(meter.counts)
    a_step = counts[1] - counts[0]
    assert 0 < a_step["launches"] <= 2 * 200  # two blocks are trained
    assert a_step["to host"] == a_step["to card"] == 0


def test_launches_copies_and_reads_of_a_ranking(shaped, tmp_path, monkeypatch):
    with metered(12):
        run = distkge.train(shaped["fb15k-237"], tmp_path, dim=64, epochs=1, eval_every=0)
    reads, load = [], safetensors.torch.load
    monkeypatch.setattr(safetensors.torch, "load", lambda x: reads.append(1) or load(x))
    with metered(12) as meter:
        run.evaluate()
    shards = sum(len(table["shards"]) for table in run.stored.snapshot["tables"].values())
    assert len(reads) <= 3 * shards
    assert meter.counts["to host"] == 1 and meter.counts["to card"] <= 50
    assert meter.counts["launches"] <= 20 * 2 * 237 + 3000
