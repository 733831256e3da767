"""The epochs of a run. Validation, checkpoints and logs are listeners."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from distkge.support import console
from distkge.support.jit import clock
from distkge.training.trainer import Trainer

Metrics = dict[str, Any]  # of an epoch: a line of metrics.jsonl


class Listener:
    """Every rank calls each method, so they may use collectives."""

    def before_block(self) -> None:
        """The trainer's progress says where a resumed run would begin."""

    def after_epoch(self, metrics: Metrics) -> None:
        """The tables can be read. What is added to the metrics, later listeners see."""


def epochs(trainer: Trainer, listeners: Sequence[Listener] = ()) -> Iterator[Metrics]:
    """Collective: train from where the trainer's progress stands, and yield as each epoch ends."""
    progress = trainer.progress
    while not progress.is_over:
        started = clock() - progress.seconds
        bar = console.progress(f"epoch {progress.epoch + 1}", trainer.task.edges, "edges")
        with closing(trainer.blocks()) as blocks, bar as advance:
            advance(progress.edges)
            for block in blocks:
                progress.window, progress.step = block.position.index, block.steps.start
                progress.seconds = clock() - started
                for listener in listeners:
                    listener.before_block()
                edges = trainer.train_block(block)
                progress.edges += edges
                advance(edges)
        loss = (progress.loss + trainer.take_loss()) / progress.edges
        seconds, progress.epoch = clock() - started, progress.epoch + 1
        rate = progress.edges / seconds
        metrics = {
            "epoch": progress.epoch,
            "loss": loss,
            "seconds": seconds,
            "edges_per_second": rate,
        }
        progress.start_epoch()
        for listener in listeners:
            listener.after_epoch(metrics)
        yield metrics
