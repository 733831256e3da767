"""Times whole epochs from Parquet, with reading, sampling and the exchange, and saves no model."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch

from distkge.data.dataset import Dataset, find_dataset
from distkge.data.synthetic import generate
from distkge.importing.options import ImportOptions
from distkge.importing.prepare import open_or_prepare
from distkge.models import Model
from distkge.options import JobOptions
from distkge.parallel.group import Group
from distkge.support.console import say
from distkge.support.errors import UserError
from distkge.support.machine import peak_memory
from distkge.support.storage import PathLike
from distkge.training.forecast import computing, forecast
from distkge.training.runner import epochs
from distkge.training.unsaved import fresh_trainer, warm_up

PHASES = ("reading", "sampling", "compute", "exchange", "swapping", "waiting")


def bring_graph(data: Any, folder: PathLike, importing: ImportOptions, group: Group) -> Dataset:
    """Collective: rank 0 prepares or generates the graph, unless it is a dataset already."""

    def make() -> str:
        if isinstance(data, list | tuple):
            return str(generate(folder, *data).folder)
        return str(open_or_prepare(data, folder, importing).folder)

    path = group.on_rank_zero(make)
    with group.sharing_errors():
        if not (dataset := find_dataset(path)):
            raise UserError(f"rank {group.rank} does not see {path}; give --out a shared folder")
    return dataset


def measure(
    dataset: Dataset,
    kind: type[Model],
    given: Mapping[str, Any],
    job: JobOptions,
    group: Group,
    nodes: Sequence[int] = (),
) -> dict[str, Any]:
    """Collective. Memory, bytes and phases are those of the worker that has the most."""
    started = time.perf_counter()
    job = replace(job, compile=job.compile is not False)  # as a run of real length would be
    with fresh_trainer(dataset, kind, {"epochs": 1, **given}, job, group) as trainer:
        options, plan = trainer.options, trainer.plan
        say(f"plan: {plan.describe()}")
        warm_up(trainer)
        ready, updates = time.perf_counter(), trainer.progress.updates
        group.bytes_sent = group.bytes_between_nodes = 0
        edges = dataset.sizes["train"] * len(list(epochs(trainer)))
        seconds = time.perf_counter() - ready
        sent, afar = group.bytes_sent, group.bytes_between_nodes
        phases = trainer.stopwatch.take()
        peak, compute = peak_memory(), computing(seconds, phases, group) / options.epochs
        forecasts = group.on_rank_zero(
            lambda: (
                [forecast(dataset, trainer, compute, n, job.link) for n in nodes]
                if job.link
                else []
            )
        )
    mine = {
        "peak_host_bytes": peak,
        "peak_device_bytes": torch.cuda.max_memory_reserved() if group.device.type == "cuda" else 0,
        "bytes_sent_per_epoch": sent // options.epochs,
        "bytes_between_nodes_per_epoch": afar // options.epochs,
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
        "partitions": plan.layout.partitions,
        "padding": 1
        - edges / ((trainer.progress.updates - updates) * plan.sampling.shape.edges * group.size),
        "forecasts": forecasts,
        "graph": dataset.info(),
        "options": asdict(options),
    }
