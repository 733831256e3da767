"""Whole runs: reproducibility, resuming, early stopping, and what they refuse to overwrite."""

import errno
import json
import os
import shutil
import signal
import threading

import pytest
import torch
from graphs import QUICK, assert_same_model, random_graph, tables, write_tsv

import distkge
from distkge import Interrupted, TrainingError, UserError
from distkge.store.run import RunFolder
from distkge.support.storage import Location
from distkge.training import checkpoints, listeners
from distkge.training.trainer import Trainer


def interrupt_at(monkeypatch, block):
    train, calls = Trainer.train_block, iter(range(10**6))

    def interrupted(*arguments):
        if next(calls) == block:
            os.kill(os.getpid(), signal.SIGTERM)
        return train(*arguments)

    monkeypatch.setattr(Trainer, "train_block", interrupted)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("model", ["complex", "transr"])
def test_a_seed_gives_the_same_embeddings(graph, tmp_path, model, threads):
    options = {**QUICK, "model": model, "threads": threads, "dropout": 0.1}
    for name, seed in ("a", 5), ("b", 5), ("c", 6):
        torch.manual_seed(hash(name))
        distkge.train(graph, tmp_path / name, **options, seed=seed)
    assert_same_model(tmp_path / "a", tmp_path / "b")
    assert not torch.equal(tables(tmp_path / "a")[0], tables(tmp_path / "c")[0])


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"model": "rotate", "dropout": 0.2},
        {"partitions": 6},
        {"partitions": 6, "overlap": True},
        {"optimizer": "sgd"},
    ],
    ids=str,
)
def test_an_interrupted_run_equals_an_undisturbed_one(graph, tmp_path, monkeypatch, case):
    options = {**QUICK, **case, "epochs": 3, "batch_size": 2}  # several blocks an epoch
    whole = distkge.train(graph, tmp_path / "whole", **options)
    for block in 1, 2:
        with monkeypatch.context() as patch, pytest.raises(Interrupted):
            interrupt_at(patch, block)
            distkge.train(graph, tmp_path / "cut", **options)
    assert RunFolder(tmp_path / "cut").checkpoint["latest"]["progress"]["edges"] > 0
    cut = distkge.train(graph, tmp_path / "cut", **options)
    assert_same_model(tmp_path / "whole", tmp_path / "cut")
    assert [line["epoch"] for line in cut.metrics()] == [1, 2, 3]
    assert [m["loss"] for m in cut.metrics()] == pytest.approx([m["loss"] for m in whole.metrics()])


def test_parking_behind_the_compute_changes_no_bit(graph, tmp_path):
    for overlap in False, True:
        distkge.train(graph, tmp_path / str(overlap), **QUICK, partitions=6, overlap=overlap)
    assert_same_model(tmp_path / "False", tmp_path / "True")


@pytest.mark.parametrize("model", ["complex", "rescal", "transe", "rotate"])
def test_sgd_learns_a_graph_with_hubs_at_its_default_rates(tmp_path, model):
    options = {"model": model, "optimizer": "sgd", "dim": 32, "epochs": 8, "eval_every": 0}
    assert distkge.train("demo", tmp_path, **options).evaluate("valid")["mrr"] > 0.45


def test_a_finished_run_says_so_and_can_be_extended(graph, tmp_path, capsys):
    distkge.train(graph, tmp_path / "run", **QUICK)
    before = (tmp_path / "run/checkpoint.json").read_text()
    distkge.train(graph, tmp_path / "run")
    assert "is finished" in capsys.readouterr().err
    assert (tmp_path / "run/checkpoint.json").read_text() == before
    run = distkge.train(graph, tmp_path / "run", epochs=4, partitions=4)
    assert [line["epoch"] for line in run.metrics()] == [1, 2, 3, 4]
    assert {"loss", "seconds", "edges_per_second", "valid_mrr"} < run.metrics()[-1].keys()
    assert len(list((tmp_path / "run/snapshots").iterdir())) <= 2  # the latest and the best


def test_another_run_is_never_overwritten(graph, tmp_path):
    distkge.train(graph, tmp_path / "run", **QUICK)
    before = tables(tmp_path / "run")
    with pytest.raises(UserError, match="--dim 8, which cannot change to 10"):
        distkge.train(graph, tmp_path / "run", dim=10)
    with pytest.raises(UserError, match="--model complex"):
        distkge.train(graph, tmp_path / "run", model="transe")
    with pytest.raises(UserError, match="other input"):
        distkge.train(random_graph(20, 2, 60), tmp_path / "run")
    with pytest.raises(UserError, match="not a distkge dataset"):
        distkge.prepare(random_graph(20, 2, 60), tmp_path / "run")
    with pytest.raises(UserError, match="not a distkge export"):
        distkge.load(tmp_path / "run").export(tmp_path / "run")
    assert all(map(torch.equal, before, tables(tmp_path / "run")))


def test_a_changed_file_is_refused_but_a_run_that_learnt_nothing_starts_afresh(tmp_path):
    file = write_tsv(tmp_path / "edges.tsv", random_graph(20, 2, 60))
    with pytest.raises(UserError, match="must be even"):
        distkge.train(file, tmp_path / "run", dim=7)
    write_tsv(file, random_graph(21, 2, 60))
    assert distkge.train(file, tmp_path / "run", **QUICK).info()["entities"] == 21
    write_tsv(file, random_graph(22, 2, 60))
    with pytest.raises(UserError, match="other input"):
        distkge.train(file, tmp_path / "run", **QUICK)


def test_training_stops_early_and_keeps_the_best_model(graph, tmp_path):
    options = {**QUICK, "epochs": 200, "eval_every": 1, "patience": 2, "lr_decay": "none"}
    run = distkge.train(graph, tmp_path / "run", **options)
    scores = [line["valid_mrr"] for line in run.metrics()]
    assert len(scores) < 200 and scores[-1] < max(scores)
    assert run.evaluate("valid")["mrr"] == pytest.approx(max(scores))


def test_no_evaluation_and_no_held_out_triples(graph, tmp_path, capsys):
    run = distkge.train(graph, tmp_path / "quiet", **QUICK, eval_every=0)
    assert "MRR" not in capsys.readouterr().err.upper()
    assert all("valid_mrr" not in line for line in run.metrics())
    run = distkge.train([("a", "r", "b"), ("c", "r", "d")], tmp_path / "pairs", **QUICK)
    assert "no scores" in capsys.readouterr().err
    assert run.predict(head="a", relation="r")


def test_a_diverging_run_keeps_its_last_good_checkpoint(graph, tmp_path, monkeypatch):
    distkge.train(graph, tmp_path / "run", **QUICK)
    before = (tmp_path / "run/checkpoint.json").read_text()
    monkeypatch.setattr("distkge.training.trainer.bias_correction", lambda *_: 1e38)
    with pytest.raises(TrainingError, match="no longer finite"):
        distkge.train(graph, tmp_path / "run", epochs=5)
    assert (tmp_path / "run/checkpoint.json").read_text() == before


def test_rows_that_no_loss_has_seen_yet_are_checked_too(graph, tmp_path):
    options = {**QUICK, "batch_size": 10**4, "epochs": 1, "eval_every": 0}
    with pytest.raises(TrainingError, match="nothing was saved"):
        distkge.train(graph, tmp_path / "run", **options, lr=1e39)
    assert not list((tmp_path / "run").rglob("*.safetensors"))


@pytest.mark.parametrize("fails_at", ["relations.state", "checkpoint.json"])
def test_a_full_disk_leaves_the_last_checkpoint_whole(graph, tmp_path, monkeypatch, fails_at):
    options = {**QUICK, "lr_decay": "none", "eval_every": 0}
    distkge.train(graph, tmp_path / "run", **options)
    before, write = tables(tmp_path / "run"), Location.write

    def full(file, content):
        if fails_at in file.path:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(file, content)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr(Location, "write", full)
        distkge.train(graph, tmp_path / "run", epochs=3)
    assert all(map(torch.equal, before, tables(tmp_path / "run")))
    distkge.train(graph, tmp_path / "run", epochs=3)
    distkge.train(graph, tmp_path / "whole", **{**options, "epochs": 3})
    assert_same_model(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize(
    ("pattern", "damage", "cause"),
    [
        ("entities.state-*", lambda data: data[:-9], "cut off"),
        ("entities.state-*", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "altered"),
        ("train/part-*", lambda data: data[: len(data) // 2], "damaged"),
        ("train/part-*", lambda data: data[:300] + bytes([data[300] ^ 1]) + data[301:], "damaged"),
    ],
)
def test_a_damaged_shard_is_named(graph, tmp_path, pattern, damage, cause):
    dataset = shutil.copytree(graph, tmp_path / "dataset")
    distkge.train(dataset, tmp_path / "run", **QUICK)
    before = (tmp_path / "run/checkpoint.json").read_text()
    file = next((tmp_path / "run").rglob(pattern))
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(UserError, match=f"{file.name} is .*{cause}"):
        distkge.train(dataset, tmp_path / "run", epochs=3)
    assert (tmp_path / "run/checkpoint.json").read_text() == before


def test_a_run_that_cannot_fit_names_the_memory_that_would(graph, tmp_path, capsys):
    options = {**QUICK, "dim": 16_384, "epochs": 1, "batch_size": 8, "negatives": 2}
    with pytest.raises(UserError, match=r"--memory \d+MB") as refusal:
        distkge.train(graph, tmp_path / "run", **options, memory="100MB")
    memory = str(refusal.value).split("--memory ")[1].split(",")[0]
    distkge.train(graph, tmp_path / "run", **options, memory=memory)
    assert "plan: table" in capsys.readouterr().err


def test_a_later_format_is_refused(graph, tmp_path):
    distkge.train(graph, tmp_path / "run", **QUICK)
    file = tmp_path / "run/run.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "format": 99}))
    with pytest.raises(UserError, match="upgrade distkge"):
        distkge.load(tmp_path / "run")


def test_everything_works_through_fsspec(graph, tmp_path):
    root = f"memory://{tmp_path.name}/[odd]"
    run = distkge.train(graph, f"{root}/run", **QUICK)
    assert run.evaluate() == distkge.train(graph, tmp_path / "run", **QUICK).evaluate()
    assert "entities/part-00001.parquet" in run.export(f"{root}/export")["files"]
    assert len(Location.of(f"{root}/run/snapshots").children()) in (1, 2)


def test_tensorboard_reads_the_curves(graph, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = distkge.train(graph, tmp_path / "run", **QUICK, tensorboard=True)
    points = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("loss")
    assert [p.value for p in points] == pytest.approx([line["loss"] for line in run.metrics()])


def test_training_goes_on_while_a_checkpoint_is_written(graph, tmp_path, monkeypatch):
    write, epoch_ended, waited = checkpoints.write_shard, threading.Event(), []

    def slowly(*arguments):
        if not waited:
            waited.append(epoch_ended.wait(60))
        return write(*arguments)

    monkeypatch.setattr(checkpoints, "write_shard", slowly)
    options = {**QUICK, "epochs": 1, "checkpoint_seconds": 0}
    run = distkge.train(graph, tmp_path, **options, callbacks=[lambda _: epoch_ended.set()])
    saved = run.stored.checkpoint
    assert set(waited) == {True} and saved["best"]["folder"] == saved["latest"]["folder"]


def test_a_huge_tables_best_model_is_saved_three_times_at_most(graph, tmp_path, monkeypatch):
    saves, save, gains = [], checkpoints.Checkpoints.save, iter(range(99))
    monkeypatch.setattr(listeners, "HUGE_FLOATS", 1)
    monkeypatch.setattr(listeners, "summarize", lambda _: {"mrr": next(gains)})
    monkeypatch.setattr(
        checkpoints.Checkpoints, "save", lambda *x, **y: saves.append(y) or save(*x, **y)
    )
    run = distkge.train(graph, tmp_path, **{**QUICK, "epochs": 9}, eval_every=1)
    assert len(saves) == 3 and run.stored.snapshot["epoch"] == 9
