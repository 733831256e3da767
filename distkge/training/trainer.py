"""A worker's tables, and the loop that trains them on one block of steps after another."""

import math
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from typing import Any

import torch
from torch import Tensor

from distkge import kernels
from distkge.data.dataset import Dataset
from distkge.errors import TrainingError
from distkge.inference.blocks import Blocks
from distkge.inference.scoring import Scorer
from distkge.kernels.reference import ADAM_BETAS
from distkge.models import Model
from distkge.options import JobOptions, TrainOptions
from distkge.parallel.devices import seed_torch, tf32
from distkge.parallel.directory import Visit
from distkge.parallel.group import Group
from distkge.parallel.parking import Parking
from distkge.parallel.server import Server
from distkge.parallel.table import Table
from distkge.sampling.batches import Batch
from distkge.sampling.sampler import Block, Sampler
from distkge.training.fused import FusedStep, fuses
from distkge.training.objective import Objective
from distkge.training.plan import Plan, relation_optimizer
from distkge.training.progress import Decay
from distkge.training.step import Gradients, Replayed, Step

Source = Callable[[range, int], Tensor]  # a span of a table: its values, or its optimizer state
TABLES = ("entities", "relations")


class Trainer:
    """A context manager, whose methods are collective."""

    def __init__(
        self,
        dataset: Dataset,
        model: Model,
        options: TrainOptions,
        job: JobOptions,
        plan: Plan,
        group: Group,
    ) -> None:
        self.options, self.group, self.plan = options, group, plan
        self.updates = 0  # optimizer steps so far
        self.decay = Decay(0, 1.0, options.epochs)
        self._cleanup = ExitStack()
        feed, device, parking = plan.feed, group.device, None
        if feed.entities.visitors:
            parking = Parking(
                feed.entities,
                plan.entity_widths,
                plan.parked_in_memory,
                plan.scratch,
                device.type == "cuda",
            )
        self.entities = Table(
            feed.entities, plan.entity_widths, len(feed.entity_inbox), group, parking
        )
        self._cleanup.callback(self.entities.close)
        self.relations = Table(
            feed.relations, plan.relation_widths, len(feed.relation_inbox), group
        )
        self.tables = dict(zip(TABLES, (self.entities, self.relations), strict=True))
        self.sampler = Sampler(dataset, options, feed, group)
        self.stopwatch = self.sampler.stopwatch
        blocks = Blocks(model, device, job.plain, plan.workspace)
        self.scorer = Scorer(blocks, options.reciprocal, self.entities, self.relations, group)

        ops = kernels.for_device(device, job.plain)
        model.times = ops.times
        self._servers = [
            Server(self.entities, options.optimizer, ops, group, options.delay),
            Server(self.relations, relation_optimizer(options), ops, group, options.delay),
        ]
        sizes = dataset.entities, dataset.sizes["train"]
        objective = Objective(model, options, feed.shape, ops, group, *sizes, plan.step.block)
        self._eager = Step(
            objective, self.entities, self.relations, plan.step.chunks, plan.compiled
        )
        self._step: Callable[[Batch], Gradients] = self._eager
        if plan.graph:
            self._step = Replayed(self._eager)
        elif fuses(objective):
            self._step = FusedStep(objective, self.entities, self.relations)
        self._held: Visit | None = None
        self._loss = torch.zeros((), dtype=torch.float64, device=device)

    def __enter__(self) -> "Trainer":
        gpus = [self.group.device] if self.group.device.type == "cuda" else []
        self._cleanup.enter_context(torch.random.fork_rng(gpus))
        self._cleanup.enter_context(torch.enable_grad())
        if gpus:  # for relation matrices
            self._cleanup.enter_context(tf32())
        return self

    def __exit__(self, *error: Any) -> None:
        self._cleanup.close()

    def load(self, sources: dict[str, Source], epoch: int = 0, window: int = 0) -> None:
        """Fill the tables, with the partitions where that window wants them."""
        stage = next(stage for stage in self.sampler.stages(epoch) if stage.index == window)
        with self.group.together():
            self.entities.fill(stage.visit.round.holdings, sources["entities"])
            self.relations.fill(self.relations.holdings, sources["relations"])

    def freeze(self, marks: dict[str, Tensor]) -> None:
        """Keep the rows of each table whose ids are marked as they are."""
        self._eager.frozen = {self.tables[k]: v.to(self.group.device) for k, v in marks.items()}

    def blocks(self, epoch: int, window: int = 0, step: int = 0) -> Generator[Block, None, None]:
        with closing(self.sampler.blocks(epoch, window, step)) as blocks:
            while True:
                with self.stopwatch("waiting"):
                    block = next(blocks, None)
                if block is None:
                    return
                yield block

    def train(self, epoch: int, block: Block) -> int:
        """Train on a block, and return its edges on all workers."""
        with self.stopwatch("waiting"):
            edges = self.group.sum(torch.from_numpy(block.edges))
        with self.stopwatch("exchange"):
            self._hold(block)
            for server, requests in zip(self._servers, block.requests, strict=True):
                server.open(requests)
        # The objective is a mean over the real edges of all workers, and over both sides.
        block.batches.weights.div_(2 * edges.clamp(min=1)[:, None, None])
        batches = block.batches.to(self.group.device)
        if self.options.dropout:
            seed_torch(block.seed, self.group.device)
        for step, count in enumerate(edges.tolist()):
            self.updates += 1
            rates = self._rates(epoch + block.done + step * block.stride)
            loss = self._train_step(step, batches[step], rates, last=step == len(edges) - 1)
            self._loss.add_(loss, alpha=count)
        return int(edges.sum())

    def is_finite(self) -> bool:
        """This worker's loss so far. Not collective, and it waits for the device."""
        return bool(self._loss.isfinite())

    def take_loss(self) -> float:
        """The objective summed over the edges since the last call. The tables are left settled."""
        with self.stopwatch("exchange"):
            self.entities.settle()
        with self.stopwatch("compute"):
            total = float(self.group.sum(self._loss))
        self._loss.zero_()
        if not math.isfinite(total):
            raise TrainingError(
                f"the loss is no longer finite after {self.updates} steps; nothing from then on"
                f" is saved. Try an --lr below {self.options.lr:g}"
            )
        return total

    def _train_step(self, step: int, batch: Batch, rates: list[float], last: bool) -> Tensor:
        with self.stopwatch("exchange"):
            for server in self._servers:
                server.request(step)
            for server in self._servers:
                server.receive()
            self.entities.advance()
        with self.stopwatch("compute"):
            loss, *found = self._step(batch)
        with self.stopwatch("exchange"):
            for server, parts in zip(self._servers, found, strict=True):
                server.push(step, parts)
            found = [s.collect(own, last) for s, own in zip(self._servers, found, strict=True)]
        with self.stopwatch("compute"):
            for server, parts, rate in zip(self._servers, found, rates, strict=True):
                server.update(parts, rate)
        return loss

    def _hold(self, block: Block) -> None:
        if self._held is not block.stage.visit:
            self._held = block.stage.visit
            self.entities.hold(block.stage.visit, block.stage.upcoming)
            if not self.plan.feed.shape.negatives:
                self._eager.resident_ids.copy_(self.entities.resident_ids())

    def _rates(self, epochs_done: float) -> list[float]:
        options = self.options
        factor = self.decay.at(epochs_done) if options.lr_decay == "linear" else 1
        if options.optimizer == "adam":
            first, second = (1 - beta**self.updates for beta in ADAM_BETAS)
            factor *= math.sqrt(second) / first
        return [options.lr * factor, options.relation_lr * factor]
