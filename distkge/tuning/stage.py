"""The trials of a search on one graph: the whole, or its core. Several workers share the log."""

import gc
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from distkge.data.dataset import Dataset
from distkge.inference.ranking import choosing, summarize
from distkge.models import Model
from distkge.options import JobOptions
from distkge.parallel.group import Group
from distkge.support.console import joined, say, silenced
from distkge.support.errors import TrainingError, UserError
from distkge.training.runner import Listener, epochs
from distkge.training.unsaved import fresh_trainer
from distkge.tuning.space import Space, distributions

CHECKS = 3  # in a trial: it ends early if its MRR is below the median of the others' at that point
TRIPLES = 4000
ENDED = TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL


class Deadline(Listener):
    def __init__(self, when: float) -> None:
        self.when = when

    def before_block(self) -> None:
        if time.monotonic() > self.when:
            raise TimeoutError


@dataclass
class Stage:
    dataset: Dataset
    kind: type[Model]
    fixed: Mapping[str, Any]  # the options that a trial has, unless it varies them
    space: Space
    study: optuna.Study
    job: JobOptions
    alone: Group

    def __post_init__(self) -> None:
        self._ranking = choosing(self.dataset, TRIPLES)

    def ended(self) -> list[FrozenTrial]:
        """Not those that were killed, or cut off by the deadline."""
        return [x for x in self.study.get_trials(False, ENDED) if "cut off" not in x.user_attrs]

    def best(self) -> list[FrozenTrial]:
        """The whole trials, the best first."""
        whole = self.study.get_trials(False, [TrialState.COMPLETE])
        return sorted(whole, key=lambda trial: -(trial.value or 0))

    def run(self, deadline: float, given: Mapping[str, Any] | None = None) -> None:
        """One trial: of the `given` changes to the fixed options, or else of the sampler's."""
        study, every = self.study, distributions(self.space)
        if given is None:
            trial = study.ask(every)
        else:
            trial = self._ask_for(given, {name: every[name] for name in given})
        started, outcome = time.monotonic(), ""
        try:
            mrr = self._train(trial, deadline, may_prune=given is None)
            study.tell(trial, mrr)
            outcome = f"valid MRR {mrr:.4f}"
        except optuna.TrialPruned:
            study.tell(trial, state=TrialState.PRUNED)
            outcome = "pruned"
        except (TimeoutError, TrainingError, UserError) as error:
            is_late = isinstance(error, TimeoutError)
            trial.set_user_attr(
                "cut off" if is_late else "error", outcome := str(error) or "out of time"
            )
            study.tell(trial, state=TrialState.FAIL)
        changes = {k: v for k, v in trial.params.items() if v != self.fixed.get(k)}
        listed, seconds = joined(changes) or "the defaults", time.monotonic() - started
        say(f"{study.study_name} trial {trial.number} ({listed}): {outcome}, {seconds:.0f} s")

    def _ask_for(self, given: Mapping[str, Any], among: dict[str, Any]) -> optuna.Trial:
        """Not through the queue, from which another worker could take it."""
        sampler = self.study.sampler
        self.study.sampler = optuna.samplers.PartialFixedSampler(dict(given), sampler)
        try:
            return self.study.ask(among)
        finally:
            self.study.sampler = sampler

    def _train(self, trial: optuna.Trial, deadline: float, may_prune: bool) -> float:
        gc.collect()  # the last trial's tables make way
        given = {**self.fixed, **trial.params, "valid_triples": TRIPLES}
        with (
            silenced(),
            fresh_trainer(self.dataset, self.kind, given, self.job, self.alone) as trainer,
        ):
            checked, mrr = 0, 0.0
            for metrics in epochs(trainer, [Deadline(deadline)]):
                if (
                    check := math.floor(CHECKS * metrics["epoch"] / trainer.options.epochs)
                ) > checked:
                    checked, mrr = check, summarize(self._ranking.ranks(trainer.scorer))["mrr"]
                    trial.report(mrr, check)
                    if may_prune and check < CHECKS and trial.should_prune():
                        raise optuna.TrialPruned
        return mrr
