"""A worker's tables, and the training step that changes them."""

import math
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from typing import Any

import torch
from torch import Tensor

from distkge import kernels
from distkge.data.dataset import Dataset
from distkge.inference.plan import ScoringPlan
from distkge.inference.scoring import Scorer
from distkge.models import Model
from distkge.optim import bias_correction
from distkge.options import JobOptions, TrainOptions
from distkge.parallel.devices import seed_torch, tf32
from distkge.parallel.directory import Subround
from distkge.parallel.group import Group
from distkge.parallel.pinning import upload
from distkge.sampling.batches import Batch
from distkge.sampling.sampler import Block, Sampler
from distkge.sampling.shape import BatchShape
from distkge.support.errors import TrainingError
from distkge.tables.parameters import Parameters
from distkge.tables.parking import Parking
from distkge.tables.server import Gradients, Server
from distkge.tables.table import Table
from distkge.training.plan import make_plan
from distkge.training.progress import Progress
from distkge.training.steps import make_step
from distkge.training.task import Task

PROMPT_STEPS = 24  # at first rows move so far in a step that late ones would mislead
Source = Callable[[range, int], Tensor]  # a span of a table: its values, or its optimizer state


class Trainer:
    """A context manager. Making one, and each of its methods, is collective."""

    def __init__(
        self,
        dataset: Dataset,
        model: Model,
        options: TrainOptions,
        job: JobOptions,
        group: Group,
        progress: Progress,
    ) -> None:
        self.options, self.group, self.progress = options, group, progress
        self._cleanup, ops = ExitStack(), kernels.for_device(group.device, job.plain)
        model.times = ops.times
        shape, edges = BatchShape.of(options, dataset.relations, group.size), dataset.sizes["train"]
        self.task = Task(model, options, shape, ops, group, dataset.entities, edges, job.products)
        self.plan = plan = make_plan(dataset, self.task, job)
        self.sampler = Sampler(dataset, options, plan.sampling, group)
        self.stopwatch = self.sampler.stopwatch
        self.tables: dict[str, Table] = {}
        for name, spec in plan.tables.items():
            where = plan.parked_in_memory, plan.scratch, group.device.type == "cuda"
            parked = (
                (Parking(spec.layout, spec.widths, *where), self.sampler.hubs.own)
                if spec.layout.sample
                else ()
            )
            self.tables[name] = self._cleanup.enter_context(closing(Table(spec, group, *parked)))
        self.server = Server(self.tables, ops, group, getattr(torch, options.wire))
        if options.freeze:
            model.requires_grad_(False).eval()
        optimizer = plan.tables["relations"].optimizer
        self.parameters = self.task.parameters = Parameters(model, optimizer, ops, group)
        self.step = make_step(plan.step, self.task, self.tables)
        self._scoring = ScoringPlan(model, group.device, job.plain, plan.workspace)
        self._held: Subround | None = None
        self._loss = torch.zeros((), dtype=torch.float64, device=group.device)

    def __enter__(self) -> "Trainer":
        gpus = [self.group.device] if self.group.device.type == "cuda" else []
        self._cleanup.enter_context(torch.random.fork_rng(gpus))
        self._cleanup.enter_context(torch.enable_grad())
        if gpus:  # for relation matrices
            self._cleanup.enter_context(tf32())
        return self

    def __exit__(self, *error: Any) -> None:
        self._cleanup.close()

    @property
    def scorer(self) -> Scorer:
        """For use before the next step."""
        readers = self.tables["entities"], self.tables["relations"]
        return Scorer(self._scoring, self.options.reciprocal, *readers, self.group)

    def train_step(self, step: int, batch: Batch, lr_scale: float, is_last: bool) -> Tensor:
        """One step, with each table's rate times `lr_scale`. Returns this worker's loss."""
        server = self.server
        with self.stopwatch("exchange"):
            server.serve(step)  # all-to-all: owners send the rows that others lack
            server.receive()
        with self.stopwatch("compute"):
            loss, gradients = self.step(batch)
            gradients = self._unfrozen(batch, gradients)
        with self.stopwatch("exchange"):
            server.push(step, gradients)  # all-to-all: gradients go back to the owners
            gradients = server.collect(gradients, is_last)
        with self.stopwatch("compute"):
            server.update(gradients, lr_scale)
            self.parameters.update(lr_scale * self.options.relation_lr)  # all-reduce, if any
        return loss

    def train_block(self, block: Block) -> int:
        """Train on a block of steps, and return its edges on all workers."""
        options, progress = self.options, self.progress
        with self.stopwatch("waiting"):
            edges = self.group.sum(torch.from_numpy(block.edges))  # all-reduce
        if self._held is not block.position.subround:  # parked partitions come and go
            with self.stopwatch("swapping"):
                self._held = block.position.subround
                self.tables["entities"].hold(self._held, block.position.upcoming)
        with self.stopwatch("exchange"):
            delay = self.plan.delay and progress.updates >= PROMPT_STEPS
            self.server.open(block.requests, delay)  # all-to-all: owners learn what will be needed
        # The objective is a mean over the real edges of all workers, and over both sides.
        block.batches.weights.div_(2 * edges.clamp(min=1)[:, None, None])
        batches = block.batches.map(lambda x: upload(x, self.group.device))
        seed_torch(block.seed, self.group.device)  # for dropout
        for step, count in enumerate(edges.tolist()):
            progress.updates += 1
            done = progress.epoch + block.done + step * block.stride
            scale = progress.decay.at(done) if options.lr_decay == "linear" else 1
            scale *= bias_correction(options.optimizer, progress.updates)
            loss = self.train_step(step, batches[step], scale, is_last=step == len(edges) - 1)
            self._loss.add_(loss, alpha=count)
        return int(edges.sum())

    def _unfrozen(self, batch: Batch, gradients: Gradients) -> Gradients:
        used = (batch.entity_ids, batch.entity_rows), (batch.relation_ids, batch.relation_rows)
        return {
            name: table.unfrozen(gradients[name], *ids_and_rows)
            for (name, table), ids_and_rows in zip(self.tables.items(), used, strict=True)
        }

    def load(self, sources: dict[str, Source]) -> None:
        with self.group.sharing_errors():
            for name, table in self.tables.items():
                table.fill(sources[name])
                # Padding must score like any other row, and be the same after a resume.
                seed_torch(0, self.group.device)
                table.spec.init(table.values[-1:], self.options.init_scale)

    def blocks(self) -> Generator[Block, None, None]:
        """Those that are left of the epoch under way."""
        at = self.progress
        goes_on = at.epoch + 1 < at.decay.end
        with closing(self.sampler.blocks(at.epoch, at.window, at.step, goes_on)) as blocks:
            while True:
                with self.stopwatch("waiting"):
                    block = next(blocks, None)
                if block is None:
                    return
                yield block

    def is_finite(self) -> bool:
        """This worker's loss so far. Not collective, and it waits for the device."""
        return bool(self._loss.isfinite())

    def take_loss(self) -> float:
        """The objective summed over the edges since the last call."""
        with self.stopwatch("compute"):
            total = float(self.group.sum(self._loss))
        self._loss.zero_()
        if not math.isfinite(total):
            raise TrainingError(
                f"the loss is no longer finite after {self.progress.updates} steps; nothing from"
                f" then on is saved. Try an --lr below {self.options.lr:g}"
            )
        return total
