"""What a stored run does beside training: validating, saving, stopping, and keeping a log."""

import json
import time
from collections.abc import Callable, Sequence
from copy import deepcopy

import torch

from distkge.inference.ranking import Ranking, summarize, triples_to_rank
from distkge.store.run import METRICS, RunFolder
from distkge.support.console import say
from distkge.support.errors import Interrupted
from distkge.support.signals import StopRequest
from distkge.training.checkpoints import Checkpoints
from distkge.training.curves import Curves
from distkge.training.runner import Listener, Metrics
from distkge.training.trainer import Trainer

FINITE_SECONDS = 1.0  # between looks at the loss, each of which waits for the device
HUGE_FLOATS = 1 << 28  # of a table whose best model is saved seldom, if the rate falls
HUGE_SAVES = 3  # in a run


class Validation(Listener):
    """Ranks a fixed sample, saves the best model, and tells the progress of any gain."""

    def __init__(self, run: RunFolder, trainer: Trainer, checkpoints: Checkpoints) -> None:
        self._trainer, self._checkpoints, self._ranking = trainer, checkpoints, None
        with trainer.group.sharing_errors():
            if run.options.eval_every:
                triples, _ = triples_to_rank(run, "valid", run.options.valid_triples)
                self._ranking = Ranking(run.dataset, triples) if len(triples) else None
        if not self._ranking:
            checkpoints.forget_best()  # the model is then the latest
        self.last_gain: float | None = None  # the MRR of a run's last epoch, if it is the best

    def after_epoch(self, metrics: Metrics) -> None:
        trainer, progress, best = self._trainer, self._trainer.progress, self._checkpoints.best
        if self._ranking and (progress.is_over or progress.epoch % trainer.options.eval_every == 0):
            with trainer.stopwatch("validation"), torch.no_grad():
                metrics["valid_mrr"] = mrr = summarize(self._ranking.ranks(trainer.scorer))["mrr"]
            progress.note_validation(mrr, trainer.options)
            if best and mrr <= best["valid_mrr"]:
                return
            if progress.is_over:  # the last checkpoint has these rows too
                self.last_gain = mrr
            elif progress.epoch - (best["epoch"] if best else 0) >= self._least_gap:
                self._checkpoints.save(valid_mrr=mrr)

    @property
    def _least_gap(self) -> float:
        """The epochs between two saves. Under a falling rate, later models are mostly better."""
        options, table = self._trainer.options, self._trainer.tables["entities"]
        is_seldom = table.count * table.width > HUGE_FLOATS and options.lr_decay == "linear"
        return options.epochs / HUGE_SAVES * is_seldom


class Saving(Listener):
    """Between blocks, the workers agree on whether to save, or to save and stop."""

    def __init__(self, trainer: Trainer, checkpoints: Checkpoints, seconds: float) -> None:
        self._trainer, self._checkpoints, self._seconds = trainer, checkpoints, seconds
        self._saved = self._checked = time.monotonic()
        self.stop = StopRequest()

    def before_block(self) -> None:
        trainer, now, broken = self._trainer, time.monotonic(), False
        if now - self._checked > FINITE_SECONDS:
            self._checked, broken = now, not trainer.is_finite()
        is_due = broken or now - self._saved >= self._seconds
        mine = torch.tensor([self.stop.number or 0, is_due, self._checkpoints.is_writing])
        with trainer.stopwatch("waiting"):
            signal, is_due, is_writing = trainer.group.maximum(mine).tolist()
        if signal or is_due:
            trainer.progress.loss += trainer.take_loss()  # fails if it is not finite
            self._checkpoints.save(latest=True, now=bool(signal))
            self._saved = time.monotonic()
        elif not is_writing:
            self._checkpoints.finish()
        if signal:
            raise Interrupted(signal)


class Log(Listener):
    """A line for each epoch: on stderr, in metrics.jsonl, for TensorBoard, and to callbacks."""

    def __init__(
        self, run: RunFolder, trainer: Trainer, tensorboard: bool, callbacks: Sequence[Callable]
    ) -> None:
        self._run, self._trainer, self._callbacks = run, trainer, callbacks
        with trainer.group.sharing_errors():
            self._curves = Curves(run.folder, tensorboard and trainer.group.rank == 0)
        trainer.group.on_rank_zero(self._publish)

    def after_epoch(self, metrics: Metrics) -> None:
        trainer = self._trainer
        say(
            f"epoch {metrics['epoch']}/{trainer.options.epochs}  loss {metrics['loss']:.4f}"
            f"  {metrics['seconds']:.1f} s  {metrics['edges_per_second']:,.0f} edges/s"
            + (f"  valid MRR {metrics['valid_mrr']:.4f}" if "valid_mrr" in metrics else "")
        )
        metrics["phases"] = trainer.stopwatch.take()
        trainer.progress.metrics.append(trainer.group.gather(metrics)[0])  # one history for all
        trainer.group.on_rank_zero(self._publish)
        for callback in self._callbacks if trainer.group.rank == 0 else ():
            callback(deepcopy(metrics))

    def _publish(self) -> None:
        """The file is written whole: an object store cannot append, and a resume may rewind."""
        history = self._trainer.progress.metrics
        (self._run.folder / METRICS).write("".join(json.dumps(x) + "\n" for x in history).encode())
        self._curves.show(history)
