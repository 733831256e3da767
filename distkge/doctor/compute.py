"""Checks of one device: each kernel, some whole steps, and a short run.

A check returns what it found, or raises an error that says what is wrong.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distkge.data.dataset import Dataset
from distkge.doctor import comparisons
from distkge.doctor.comparisons import BFLOAT16, FLOAT32, Case, call, call_reference
from distkge.inference.ranking import Ranking, summarize
from distkge.models import ComplEx, Model, RotatE, TransR
from distkge.options import JobOptions
from distkge.parallel.group import Group
from distkge.support.errors import TrainingError
from distkge.tables.reader import look_up
from distkge.training.runner import epochs
from distkge.training.unsaved import fresh_trainer, warm_up

Check = tuple[str, Callable[[], str]]

# SGD, as Adagrad would magnify the rounding of a gradient near zero.
STEPS = {"dim": 16, "epochs": 1, "batch_size": 2048, "negatives": 16, "init_scale": 0.4}
STEPS |= {"optimizer": "sgd", "lr": 1.0, "relation_lr": 0.1}  # type: ignore[dict-item]
DEMO = {"dim": 64, "epochs": 12, "batch_size": 256, "negatives": 128, "regularization": 0.05}
DEMO_MRR = 0.8  # it reaches about 0.9


def device_checks(device: torch.device, demo: Dataset) -> Iterator[Check]:
    for case in comparisons.cases():
        yield f"kernel {case.label}", partial(_kernel, case, device)
    is_card = device.type != "cpu"
    variants: dict[str, tuple[type[Model], dict[str, Any]]] = {
        kind.__name__ + ", captured" * is_card: (kind, {"compile": False})
        for kind in (ComplEx, RotatE, TransR)
    }
    variants["ComplEx, parked"] = ComplEx, {"partitions": 6, "overlap": True}
    if is_card:
        variants["ComplEx, compiled"] = ComplEx, {"compile": True}
    for name, (kind, job) in variants.items():
        yield f"steps of {name}", partial(_steps, demo, kind, job, device)
    yield "demo", partial(train_demo, demo, Group(device))


def train_demo(demo: Dataset, group: Group) -> str:
    """Collective."""
    with fresh_trainer(demo, ComplEx, DEMO, JobOptions(), group) as trainer:
        warm_up(trainer)
        rate = np.median([metrics["edges_per_second"] for metrics in epochs(trainer)])
        mrr = summarize(Ranking(demo, demo.triples("valid")).ranks(trainer.scorer))["mrr"]
    if mrr < DEMO_MRR:
        raise TrainingError(f"its MRR is {mrr:.3f}, and should be above {DEMO_MRR}")
    return f"MRR {mrr:.3f}, {rate:,.0f} edges/s"


def _kernel(case: Case, device: torch.device) -> str:
    package = "cpu" if device.type == "cpu" else "gpu"
    inputs = case.name, *case.arguments
    actual = call(package, device, torch.float32, *inputs, upstream=case.upstream)
    found = comparisons.outcome_deviation(actual, call_reference(*inputs, upstream=case.upstream))
    return _judged(found, BFLOAT16 if case.rounds and package == "gpu" else FLOAT32)


def _steps(demo: Dataset, kind: type[Model], job: dict[str, Any], device: torch.device) -> str:
    """An epoch moves the rows as it does in plain torch."""

    def moves(job: JobOptions) -> list[Tensor]:
        with fresh_trainer(demo, kind, STEPS, job, Group(device)) as trainer:

            def tables() -> list[Tensor]:
                every = trainer.tables.values()
                return [look_up(one, np.arange(one.count), trainer.group).cpu() for one in every]

            before = tables()
            list(epochs(trainer))
            return [after - start for after, start in zip(tables(), before, strict=True)]

    plain = JobOptions(plain=True, partitions=job.get("partitions"), overlap=False)
    pairs = zip(moves(JobOptions(**job)), moves(plain), strict=True)
    found = float(np.max([comparisons.deviation(*pair) for pair in pairs]))
    return _judged(found, 10 * FLOAT32 if device.type == "cpu" else 2 * BFLOAT16)


def _judged(deviation: float, tolerance: float) -> str:
    if not deviation <= tolerance:
        raise TrainingError(f"differs from plain torch by {deviation:.1e}, beyond {tolerance:.0e}")
    return f"within {deviation:.0e} of plain torch"
