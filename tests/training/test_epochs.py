"""More epochs make a better model, and no stop loses the best one."""

import os
import signal

import pytest
from graphs import QUICK
from hypothesis import given, settings
from hypothesis import strategies as st

import distkge
from distkge.options import TrainOptions
from distkge.training.progress import Progress
from distkge.training.trainer import Trainer

DEMO = {"dim": 32, "batch_size": 512, "threads": 1, "device": "cpu"}


def aimed(progress, epochs, patience=0):
    options = TrainOptions(epochs=epochs, patience=patience, eval_every=1, lr_decay="linear")
    progress.aim(options)
    return options


def spend(progress):
    """Run to the end, and return the sum of the rates."""
    total = sum(
        progress.decay.at(epoch + 0.5) for epoch in range(progress.epoch, progress.decay.end)
    )
    progress.epoch = progress.decay.end
    return total


@given(st.lists(st.integers(1, 200), min_size=1, max_size=4, unique=True).map(sorted))
@settings(derandomize=True)
def test_an_extended_run_has_the_rates_of_a_straight_one(lengths):
    progress, total = Progress(), 0
    for epochs in lengths:
        aimed(progress, epochs)
        total += spend(progress)
    assert total == pytest.approx(lengths[-1] / 2)


def test_out_of_patience_the_rate_still_falls_to_zero():
    progress = Progress()
    options = aimed(progress, 100, patience=2)
    for progress.epoch, mrr in enumerate([0.5, 0.6, 0.6, 0.59], 1):
        progress.note_validation(mrr, options)
    assert (progress.decay.at(4), progress.decay.at(8), progress.is_over) == (0.96, 0, False)
    spend(progress)
    aimed(progress, 100, patience=2)
    assert progress.is_over
    aimed(progress, 101, patience=2)
    assert not progress.is_over and progress.stale == 0


def test_an_extended_run_comes_close_to_a_straight_one(tmp_path):
    distkge.train("demo", tmp_path / "extended", **DEMO, model="rotate", epochs=3)
    runs = (
        distkge.train("demo", tmp_path / name, **DEMO, model="rotate", epochs=15)
        for name in ("extended", "straight")
    )
    extended, straight = (run.evaluate()["mrr"] for run in runs)
    assert extended > straight - 0.01


def test_by_default_a_falling_rate_is_never_cut_short(graph, tmp_path):
    assert (
        len(distkge.train(graph, tmp_path, **{**QUICK, "epochs": 40}, eval_every=1).metrics()) == 40
    )


def test_more_epochs_after_an_early_stop_are_trained(graph, tmp_path):
    options = {**QUICK, "eval_every": 1, "patience": 1, "lr_decay": "none"}
    stopped = len(distkge.train(graph, tmp_path, **{**options, "epochs": 100}).metrics())
    assert len(distkge.train(graph, tmp_path).metrics()) == stopped < 100
    assert len(distkge.train(graph, tmp_path, epochs=200).metrics()) > stopped


def blow_in_epoch(patch, epoch, blow):
    train = Trainer.train_block

    def struck(trainer, block):
        if trainer.progress.epoch == epoch:
            blow()
        return train(trainer, block)

    patch.setattr(Trainer, "train_block", struck)


def test_sighup_saves(graph, tmp_path, monkeypatch):
    blow_in_epoch(monkeypatch, 2, lambda: os.kill(os.getpid(), signal.SIGHUP))
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with pytest.raises(distkge.Interrupted):
            distkge.train(graph, tmp_path, **{**QUICK, "epochs": 9})
    finally:
        signal.signal(signal.SIGHUP, before)
    assert distkge.load(tmp_path).stored.checkpoint["latest"]["epoch"] == 3


def test_a_restart_with_no_checkpoint_keeps_the_best_model(graph, tmp_path, monkeypatch):
    scores = []
    for epoch in 8, 1:
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            blow_in_epoch(patch, epoch, exit)
            distkge.train(graph, tmp_path, **{**QUICK, "epochs": 9})
        scores.append(distkge.load(tmp_path).evaluate("valid")["mrr"])
    assert scores[0] == scores[1]
