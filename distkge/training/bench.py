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
from distkge.data.prepare import prepare
from distkge.data.synthetic import generate
from distkge.errors import UserError
from distkge.machine import peak_memory
from distkge.models import Model
from distkge.models.registry import build_model
from distkge.options import JobOptions
from distkge.parallel.group import Group
from distkge.storage import PathLike
from distkge.training import initial
from distkge.training.checks import check
from distkge.training.defaults import choose
from distkge.training.plan import make_plan
from distkge.training.trainer import Trainer

PHASES = ("reading", "sampling", "compute", "exchange", "waiting")


def bring_graph(data: Any, folder: PathLike, importing: ImportOptions, group: Group) -> Dataset:
    """Collective: rank 0 prepares or generates the graph, unless it is a dataset already."""

    def make() -> str:
        if isinstance(data, list | tuple):
            return str(generate(folder, *data).folder)
        return str((find_dataset(data) or prepare(data, folder, importing)).folder)

    path = group.first(make)
    with group.together():
        if not (dataset := find_dataset(path)):
            raise UserError(f"rank {group.rank} does not see {path}; give --out a shared folder")
    return dataset


def measure(
    dataset: Dataset, kind: type[Model], given: Mapping[str, Any], job: JobOptions, group: Group
) -> dict[str, Any]:
    """Collective. Memory, bytes and phases are those of the worker that has the most."""
    options = choose({"epochs": 1, **given}, kind, dataset)
    model = build_model(kind, options)
    check(options, job, model)
    plan = make_plan(dataset, model, options, job, group)
    say(f"plan: {plan.describe()}")
    started = time.perf_counter()
    with Trainer(dataset, model, options, job, plan, group) as trainer:
        trainer.load(initial.fresh(model, trainer))
        with closing(trainer.blocks(0)) as blocks:  # the first block compiles the kernels
            trainer.train(0, next(blocks))
        trainer.take_loss()
        trainer.stopwatch.take()
        ready, sent, updates = time.perf_counter(), group.bytes_sent, trainer.updates
        edges = _train(trainer, options.epochs * dataset.sizes["train"])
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


def _train(trainer: Trainer, total: int) -> int:
    edges = 0
    with progress("training", total, "edges") as bar:
        for epoch in range(trainer.options.epochs):
            with closing(trainer.blocks(epoch)) as blocks:
                for block in blocks:
                    count = trainer.train(epoch, block)
                    edges += count
                    bar.update(count)
    trainer.take_loss()  # waits for the device
    return edges
