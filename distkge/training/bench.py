"""Times whole epochs from Parquet, with reading, sampling and hand-over, and saves no model."""

import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict
from typing import Any

import torch

from distkge.console import progress, say
from distkge.data.dataset import Dataset, find_dataset
from distkge.data.options import ImportOptions
from distkge.data.prepare import open_or_prepare
from distkge.data.synthetic import generate
from distkge.errors import UserError
from distkge.machine import peak_memory
from distkge.models import Model
from distkge.options import JobOptions
from distkge.parallel.group import Group
from distkge.storage import PathLike
from distkge.training.trainer import Trainer
from distkge.training.unsaved import fresh_trainer

PHASES = ("reading", "sampling", "compute", "exchange", "waiting")


def bring_graph(data: Any, folder: PathLike, importing: ImportOptions, group: Group) -> Dataset:
    """Collective: rank 0 prepares or generates the graph, unless it is a dataset already."""

    def make() -> str:
        if isinstance(data, list | tuple):
            return str(generate(folder, *data).folder)
        return str(open_or_prepare(data, folder, importing).folder)

    path = group.first(make)
    with group.together():
        if not (dataset := find_dataset(path)):
            raise UserError(f"rank {group.rank} does not see {path}; give --out a shared folder")
    return dataset


def measure(
    dataset: Dataset, kind: type[Model], given: Mapping[str, Any], job: JobOptions, group: Group
) -> dict[str, Any]:
    """Collective. Memory, bytes and phases are those of the worker that has the most."""
    started = time.perf_counter()
    with fresh_trainer(dataset, kind, {"epochs": 1, **given}, job, group) as trainer:
        options, plan = trainer.options, trainer.plan
        say(f"plan: {plan.describe()}")
        with closing(trainer.blocks(0)) as blocks:  # the first block compiles the kernels
            trainer.train(0, next(blocks))
        trainer.take_loss()
        trainer.stopwatch.take()
        ready, sent, updates = time.perf_counter(), group.bytes_sent, trainer.updates
        edges = train_through(trainer, options.epochs * dataset.sizes["train"])
        seconds = time.perf_counter() - ready
        phases = trainer.stopwatch.take()
    mine = {
        "peak_host_bytes": peak_memory(),
        "peak_device_bytes": torch.cuda.max_memory_reserved() if group.device.type == "cuda" else 0,
        "bytes_sent_per_epoch": (group.bytes_sent - sent) // options.epochs,
        **{phase: phases.get(phase, 0.0) for phase in PHASES},
    }
    everyone = group.gather(mine)
    most = {name: max(one[name] for one in everyone) for name in mine}
    return {
        "edges_per_second": edges / seconds,
        "seconds_per_epoch": seconds / options.epochs,
        "start_seconds": ready - started,
        **{name: value for name, value in most.items() if name not in PHASES},
        "seconds": {phase: most[phase] for phase in PHASES},
        "workers": group.size,
        "threads": torch.get_num_threads(),
        "device": group.device.type,
        "partitions": plan.feed.entities.partitions,
        "padding": 1 - edges / ((trainer.updates - updates) * plan.feed.shape.edges * group.size),
        "graph": dataset.info(),
        "options": asdict(options),
    }


def train_through(trainer: Trainer, total: int) -> int:
    """Train every epoch, and return the edges."""
    edges = 0
    with progress("training", total, "edges") as advance:
        for epoch in range(trainer.options.epochs):
            with closing(trainer.blocks(epoch)) as blocks:
                for block in blocks:
                    count = trainer.train(epoch, block)
                    edges += count
                    advance(count)
    trainer.take_loss()  # waits for the device
    return edges
