"""Training with no run folder, for trials, `bench` and `doctor`."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from distkge.data.dataset import Dataset
from distkge.models import Model
from distkge.models.registry import build_model
from distkge.options import JobOptions
from distkge.parallel.group import Group
from distkge.training import initial
from distkge.training.checks import check
from distkge.training.defaults import choose
from distkge.training.progress import Progress
from distkge.training.trainer import PROMPT_STEPS, Trainer


@contextmanager
def fresh_trainer(
    dataset: Dataset, kind: type[Model], given: Mapping[str, Any], job: JobOptions, group: Group
) -> Iterator[Trainer]:
    """Collective: a trainer with new tables, and defaults for the options that are not given."""
    options = choose(given, kind, dataset)
    model = build_model(kind, options)
    check(options, model)
    progress = Progress()
    progress.aim(options)
    with Trainer(dataset, model, options, job, group, progress) as trainer:
        trainer.load(initial.fresh(trainer))
        yield trainer


def warm_up(trainer: Trainer) -> None:
    """Train one block, which compiles the kernels, and forget its loss and its time."""
    with closing(trainer.blocks()) as blocks:
        trainer.train_block(next(blocks))
    trainer.progress.updates += PROMPT_STEPS  # so that the exchange is as in the rest of a run
    trainer.take_loss()
    trainer.stopwatch.take()
