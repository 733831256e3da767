"""The epochs of a run: training, validation, early stopping, metrics and checkpoints."""

import json
import time
from contextlib import closing
from dataclasses import asdict

import torch

from distkge import console
from distkge.errors import Interrupted
from distkge.inference.ranking import Ranking, summarize, triples_to_rank
from distkge.options import JobOptions
from distkge.signals import StopRequest, handling
from distkge.store.run import METRICS, RunFolder
from distkge.training.checkpoints import Checkpoints
from distkge.training.curves import Curves
from distkge.training.progress import Progress
from distkge.training.trainer import Trainer

FINITE_SECONDS = 1.0  # between looks at the loss, each of which waits for the device


class Loop:
    def __init__(
        self, run: RunFolder, trainer: Trainer, progress: Progress, job: JobOptions
    ) -> None:
        self._run, self._trainer, self._progress, self._job = run, trainer, progress, job
        self._options, self._group = run.options, trainer.group
        self._checkpoints = Checkpoints(run, trainer.tables, trainer.group)
        self._stop = StopRequest()
        self._saved = self._checked = time.monotonic()
        self._validation = None
        with self._group.together():
            self._curves = Curves(run.folder, job.tensorboard and self._group.rank == 0)
            if self._options.eval_every:
                triples, _ = triples_to_rank(run, "valid", self._options.valid_triples)
                self._validation = Ranking(run.dataset, triples) if len(triples) else None
        if not self._validation:
            self._checkpoints.best = None  # the model is then the latest

    def run(self) -> None:
        progress = self._progress
        progress.finished = False
        self._publish_metrics()
        with handling(self._stop):
            while not progress.is_over:
                self._trainer.decay = progress.decay
                self._train_epoch()
                self._end_epoch()
            progress.finished = True
            self._save()
        if progress.epoch < self._options.epochs:
            console.say(
                f"ended early: {self._options.patience} validations in a row had brought no gain"
            )
        if self._stop.number:
            raise Interrupted(self._stop.number)

    def _train_epoch(self) -> None:
        progress, trainer, total = self._progress, self._trainer, self._run.dataset.sizes["train"]
        blocks = trainer.blocks(progress.epoch, progress.window, progress.step)
        started = time.perf_counter() - progress.seconds
        with (
            closing(blocks),
            console.progress(f"epoch {progress.epoch + 1}", total, "edges") as advance,
        ):
            advance(progress.edges)
            for block in blocks:
                progress.window, progress.step = block.stage.index, block.steps.start
                progress.seconds = time.perf_counter() - started
                self._pause_if_asked()
                edges = trainer.train(progress.epoch, block)
                progress.edges += edges
                advance(edges)
        progress.loss += trainer.take_loss()
        progress.seconds = time.perf_counter() - started

    def _pause_if_asked(self) -> None:
        """Between blocks, the workers agree on whether to save, or to stop."""
        now, broken = time.monotonic(), False
        if now - self._checked > FINITE_SECONDS:
            self._checked, broken = now, not self._trainer.is_finite()
        due = now - self._saved >= self._job.checkpoint_seconds
        # One number carries the most urgent wish: a signal's plus 1, or else 1 for a save.
        with self._trainer.stopwatch("waiting"):
            wish = self._group.max(
                self._stop.number + 1 if self._stop.number else int(due or broken)
            )
        if wish:
            self._progress.loss += self._trainer.take_loss()  # fails if it is not finite
            self._save()
        if wish > 1:
            raise Interrupted(wish - 1)

    def _end_epoch(self) -> None:
        progress, options = self._progress, self._options
        progress.epoch += 1
        line = {
            "epoch": progress.epoch,
            "loss": progress.loss / progress.edges,
            "seconds": progress.seconds,
            "edges_per_second": progress.edges / progress.seconds,
        }
        text = (
            f"epoch {progress.epoch}/{options.epochs}  loss {line['loss']:.4f}"
            f"  {progress.seconds:.1f} s  {line['edges_per_second']:,.0f} edges/s"
        )
        due = options.eval_every and progress.epoch % options.eval_every == 0
        if self._validation and (due or progress.is_over):
            line["valid_mrr"] = self._validate(self._validation)
            text += f"  valid MRR {line['valid_mrr']:.4f}"
        console.say(text)
        phases = self._trainer.stopwatch.take()
        # The numbers of rank 0, so that every rank has the same history.
        progress.metrics.append(self._group.first(lambda: {**line, "phases": phases}))
        progress.start_epoch()
        self._publish_metrics()

    def _validate(self, validation: Ranking) -> float:
        progress, best = self._progress, self._checkpoints.best
        with self._trainer.stopwatch("validation"), torch.no_grad():
            mrr = summarize(validation.ranks(self._trainer.scorer))["mrr"]
        progress.note_validation(mrr, self._options)
        if not best or mrr > best["valid_mrr"]:
            with self._trainer.stopwatch("saving"):
                self._checkpoints.save_best(progress.epoch, mrr)
        return mrr

    def _save(self) -> None:
        self._progress.updates = self._trainer.updates
        with self._trainer.stopwatch("saving"):
            self._checkpoints.save_latest(asdict(self._progress))
        self._saved = time.monotonic()

    def _publish_metrics(self) -> None:
        """The file is written whole: an object store cannot append, and a resume may rewind."""

        def publish() -> None:
            lines = "".join(json.dumps(line) + "\n" for line in self._progress.metrics)
            (self._run.folder / METRICS).write(lines.encode())
            self._curves.show(self._progress.metrics)

        self._group.first(publish)
