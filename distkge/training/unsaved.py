"""Training with no run folder, for `bench`, `doctor` and the tests."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from distkge.data.dataset import Dataset
from distkge.models import Model
from distkge.models.registry import build_model
from distkge.options import JobOptions
from distkge.parallel.group import Group
from distkge.training import initial
from distkge.training.checks import check
from distkge.training.defaults import choose
from distkge.training.plan import make_plan
from distkge.training.trainer import Trainer


@contextmanager
def fresh_trainer(
    dataset: Dataset, kind: type[Model], given: Mapping[str, Any], job: JobOptions, group: Group
) -> Iterator[Trainer]:
    """Collective: a trainer with new tables, and defaults for the options that are not given."""
    options = choose(given, kind, dataset)
    model = build_model(kind, options)
    check(options, model)
    plan = make_plan(dataset, model, options, job, group)
    with Trainer(dataset, model, options, job, plan, group) as trainer:
        trainer.load(initial.fresh(model, trainer))
        yield trainer
