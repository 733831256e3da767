"""Predicts an epoch's time on several nodes, from the measured compute and the schedule's bytes."""

import math
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from distkge.data.dataset import Dataset
from distkge.options import JobOptions
from distkge.parallel.group import Group
from distkge.parallel.schedule import Partitioning
from distkge.sampling.plan import SamplerPlan
from distkge.sampling.sampler import Sampler
from distkge.sampling.shape import BatchShape
from distkge.support.console import say
from distkge.support.declare import parse_bandwidth
from distkge.training.plan import is_delayed
from distkge.training.runner import Listener, Metrics
from distkge.training.trainer import Trainer

BLOCKS = 2  # of one worker, that are counted
PAYLOAD = 0.93  # of a link's bytes: the rest is headers and receipts
SHOWING = 0.25  # of an epoch, spent on the exchange, that is worth a warning


@dataclass(frozen=True)
class Traffic:
    """What a worker sends for each edge that it trains, as its sampler would make the batches."""

    bytes: float
    between_nodes: float
    block_steps: int

    @classmethod
    def of(cls, dataset: Dataset, trainer: Trainer, job: Group) -> "Traffic":
        """For the trainer's options in another job, which need not exist, with no rows parked."""
        options, is_cpu = trainer.options, trainer.group.device.type == "cpu"
        shape = BatchShape.of(options, dataset.relations, job.size)
        layout = Partitioning(dataset.entities, job.size, 2)
        plan = SamplerPlan.of(shape, layout, dataset.sizes["train"], options, is_cpu)
        with closing(Sampler(dataset, options, plan, job).blocks(0)) as every:
            blocks = list(islice(every, BLOCKS))
        # A worker asks for a row and returns its gradient, and serves as many as it asks for.
        size = getattr(torch, options.wire).itemsize
        by_owner: Any = sum(
            block.requests[name].counts.sum(0) * (4 + 2 * size * table.width)
            for block in blocks
            for name, table in trainer.tables.items()
        )
        edges = max(1, sum(int(block.edges.sum()) for block in blocks))
        total, afar = by_owner.sum() / edges, by_owner[job.local_size :].sum() / edges
        steps = sum(len(block.steps) for block in blocks)
        return cls(float(total), float(afar), math.ceil(steps / len(blocks)))


def forecast(
    dataset: Dataset, trainer: Trainer, compute_seconds: float, nodes: int, link: str
) -> dict[str, float]:
    """An epoch on nodes like this one, given the seconds that this job's workers compute in one."""
    group, edges = trainer.group, dataset.sizes["train"]
    size = group.local_size
    job = Group(nodes=tuple(rank - rank % size for rank in range(nodes * size)))
    traffic = Traffic.of(dataset, trainer, job)
    compute = compute_seconds * group.size / job.size
    sending = traffic.between_nodes * edges / nodes / (PAYLOAD * parse_bandwidth(link))
    # A block's first rows and last gradients travel while nothing is computed.
    exposed = 1 / traffic.block_steps if is_delayed(trainer.options, job) else 1
    return {
        "nodes": nodes,
        "seconds_per_epoch": epoch_seconds(compute, sending, exposed),
        "compute_seconds": compute,
        "link_seconds": sending,
        "exposed": exposed,
        "bytes_per_edge": traffic.bytes,
        "bytes_per_edge_between_nodes": traffic.between_nodes,
    }


def epoch_seconds(compute: float, sending: float, exposed: float) -> float:
    """The shorter of the two hides behind the longer, but for its `exposed` share."""
    return max(compute, sending) + exposed * min(compute, sending)


def describe(found: dict[str, float], link: str) -> str:
    ratio = found["link_seconds"] / found["compute_seconds"]
    starved = f"; the link cannot feed the workers, which need {ratio:.1f} times its rate" * (
        ratio > 1
    )
    return (
        f"on {found['nodes']} nodes with links of {link}, an epoch would take about"
        f" {found['seconds_per_epoch']:.3g} s{starved}"
    )


def computing(seconds: float, phases: dict[str, float], group: Group) -> float:
    """The seconds of an epoch that a faster network would not save."""
    return seconds - phases.get("exchange", 0) * (not group.is_one_node)


class Outlook(Listener):
    """After the second epoch, which compiles nothing: what the network costs, or would cost."""

    def __init__(self, dataset: Dataset, trainer: Trainer, job: JobOptions) -> None:
        self._dataset, self._trainer, self._link = dataset, trainer, job.link
        self._epoch = min(trainer.progress.epoch + 2, trainer.options.epochs)

    def after_epoch(self, metrics: Metrics) -> None:
        trainer, group, seconds = self._trainer, self._trainer.group, metrics["seconds"]
        if metrics["epoch"] != self._epoch or group.rank:
            return
        compute = computing(seconds, phases := trainer.stopwatch.seconds(), group)
        if (lost := phases.get("exchange", 0) / seconds) > SHOWING and group.size > 1:
            say(f"{lost:.0%} of an epoch goes to the exchange; a larger --batch-size sends less")
        nodes = len(set(group.nodes))
        for count in (2 * nodes, 4 * nodes) if self._link else ():
            assert self._link
            say(describe(forecast(self._dataset, trainer, compute, count, self._link), self._link))
