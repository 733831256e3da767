"""A search: the defaults first, then trials. On a large graph most trials are on its dense core."""

import json
import math
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from distkge.data.dataset import Dataset
from distkge.importing.prepare import open_or_prepare
from distkge.models import ComplEx, Model
from distkge.models.registry import build_model, model_name
from distkge.options import JobOptions
from distkge.parallel.budget import share
from distkge.parallel.group import Group
from distkge.parallel.join import join
from distkge.support.console import say, silenced
from distkge.support.errors import UserError
from distkge.support.storage import MANIFESTS, Location, read_manifest, write_manifest
from distkge.training.checks import check
from distkge.training.defaults import choose
from distkge.training.setup import Request, owning
from distkge.training.trial import Trial, part_of, rarer_ends

try:
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock

    from distkge.tuning.space import Space, default_space, leads, read_space, within
    from distkge.tuning.stage import Stage
except ImportError as error:
    raise UserError(f"tune needs the tune extra ({error}): pip install optuna") from None

MANIFEST, JOURNAL, BEST = MANIFESTS["study"], "trials.log", "best.toml"
DEFAULT_TRIALS = 30
CORE_EDGES = 150_000  # a graph of four times as many is searched on a core of this size
CORE_SHARE = 0.5  # of the time that the defaults leave; the rest tries the core's best on the whole
SCALED = ("lr", "regularization", "batch_size")  # carried from the core as ratios to the defaults


def search(
    request: Request,
    named: Mapping[str, str],
    space: Any,
    seconds: float | None,
    trials: int | None,
) -> dict[str, Any]:
    """Collective. `named` has the model and the loss as `train` would take them."""
    if (seconds is not None and not seconds > 0) or (trials is not None and trials < 1):
        raise UserError("--seconds must be above 0, and --trials at least 1")
    if not request.out.is_local or "init_from" in request.given:
        raise UserError("tune needs a local or mounted folder as --out, and takes no --init-from")
    deadline = time.monotonic() + (seconds or math.inf)
    count = trials or (math.inf if seconds else DEFAULT_TRIALS)
    own = None if space is None else read_space(space)
    for name in own.keys() & request.given.keys() if own else ():
        raise UserError(f"{name} is both given and in --space; leave one of them out")
    with join(request.job) as group, ExitStack() as stack, _hushed():
        group.on_rank_zero(lambda: stack.enter_context(owning(request.out, "study")))
        whole, core = _stages(request, own, group)
        done = group.on_rank_zero(lambda: [len(x.ended()) if x else 0 for x in (whole, core)])
        if group.rank == 0 and not done[0]:
            whole.run(deadline, within(whole.space, whole.fixed))
        if core:
            finals, now = max(1, count // 8) if count < math.inf else 0, time.monotonic()
            until = now + CORE_SHARE * (deadline - now)
            _explore(core, own, until, done[1] + group.rank, count - 1 - finals, group.size)
            group.gather(None)
            _confirm(whole, core, deadline, min(count, 1 + (finals or math.inf)), group)
        else:
            first = (done[0] + group.rank) or group.size  # trial 0 has just been made
            _explore(whole, own, deadline, first, count, group.size)
        group.gather(None)
        return group.on_rank_zero(lambda: _write_best(request, named, whole))


def _stages(request: Request, own: Space | None, group: Group) -> tuple[Stage, Stage | None]:
    """Collective. The defaults and the space are settled once, and stored in the study."""
    out, kind = request.out, request.kind or ComplEx
    path = group.on_rank_zero(
        lambda: str(open_or_prepare(request.data, out / "dataset", request.importing).folder)
    )
    dataset = Dataset(path)
    if not dataset.sizes["valid"]:
        raise UserError("tune needs validation triples; give --valid, or a larger --holdout")
    asked = {"dataset": dataset.fingerprint, "model": model_name(kind), "space": own}
    asked = json.loads(json.dumps({**asked, "given": dict(request.given)}))
    stored = group.on_rank_zero(
        lambda: (out / MANIFEST).exists() and read_manifest(out / MANIFEST, "study")
    )
    if stored and any(stored[key] != value for key, value in asked.items()):
        raise UserError(
            f"{out} is a search with other data, options or space; choose another --out"
        )
    graphs = {"whole": dataset}
    if dataset.sizes["train"] > 4 * CORE_EDGES:
        graphs["core"] = Dataset(group.on_rank_zero(lambda: _core(dataset, out / "core")))

    stages, given, settled = {}, dict(request.given), {}
    job = replace(request.job, memory=share(request.job.memory, group))
    for name, graph in graphs.items():
        settled[name] = (
            stored["settled"][name] if stored else _settle(graph, kind, given, request.job, group)
        )
        usual = choose({**given, **settled[name]}, kind, graph)
        check(usual, build_model(kind, usual))
        space = own or default_space(usual, kind, graph.entities)
        space = {key: values for key, values in space.items() if key not in request.given}
        fixed = {**given, **settled[name], **{key: asdict(usual)[key] for key in space}}
        if group.rank == 0:  # it makes the study, which the others then join
            _study(out, name, None)
        group.gather(None)
        study = _study(out, name, usual.seed + group.rank)
        stages[name] = Stage(graph, kind, fixed, space, study, job, Group(group.device))
        # The core has the whole graph's shape of model and run.
        given |= {
            key: getattr(usual, key) for key in ("dim", "negatives", "epochs", "own_negatives")
        }
    group.on_rank_zero(
        lambda: write_manifest(out / MANIFEST, "study", asked | {"settled": settled})
    )
    return stages["whole"], stages.get("core")


def _settle(
    dataset: Dataset, kind: type[Model], given: Mapping[str, Any], job: JobOptions, group: Group
) -> dict[str, Any]:
    """Collective: the regularisation that `train` would find."""
    options = choose(given, kind, dataset)
    if "regularization" in given or not (trial := Trial.afforded(options, kind, dataset)):
        return {}
    return {"regularization": trial.run(dataset, kind, options, job, group)["regularization"]}


def _core(dataset: Dataset, folder: Location) -> str:
    """The edges between the entities of highest degree."""
    owned = np.zeros(dataset.entities, np.int64)
    for _, ends in rarer_ends(dataset):
        np.add.at(owned, ends, 1)
    order, is_chosen = np.argsort(-dataset.degrees(), kind="stable"), np.zeros(len(owned), bool)
    is_chosen[order[: 1 + np.searchsorted(owned[order].cumsum(), CORE_EDGES)]] = True
    with silenced():
        return str(part_of(dataset, is_chosen, folder.path).folder)


def _study(folder: Location, name: str, seed: int | None) -> optuna.Study:
    path = (folder / JOURNAL).path
    storage = optuna.storages.JournalStorage(JournalFileBackend(path, JournalFileOpenLock(path)))
    pruner = optuna.pruners.MedianPruner(n_startup_trials=3)
    study = optuna.create_study(
        storage=storage, pruner=pruner, study_name=name, direction="maximize", load_if_exists=True
    )
    draws = np.random.default_rng([seed or 0, len(study.trials)])  # a resumed search draws anew
    study.sampler = optuna.samplers.TPESampler(n_startup_trials=4, seed=int(draws.integers(2**31)))
    return study


def _explore(
    stage: Stage, own: Space | None, deadline: float, number: int, count: float, workers: int
) -> None:
    """Make this worker's trials: that of this number, and its share of the later ones."""
    usual = within(stage.space, stage.fixed)
    firsts = [usual, *([] if own else leads(stage.space, usual))]
    while number < count and time.monotonic() < deadline:
        best = next((trial.params for trial in stage.best()), usual)
        stage.run(deadline, best | firsts[number] if number < len(firsts) else None)
        number += workers
        if len(errors := [x.user_attrs.get("error") for x in stage.ended()]) > 4 and all(
            errors[-4:]
        ):
            return say(f"four trials in a row have failed, so this worker stops: {errors[-1]}")


def _confirm(whole: Stage, core: Stage, deadline: float, count: float, group: Group) -> None:
    """Try the core's best options on the whole graph."""
    tried, waiting = [trial.params for trial in whole.ended()], []
    for trial in core.best():
        values = dict(trial.params)
        for name in values.keys() & SCALED if whole.space != core.space else ():
            ours = values[name] / core.fixed[name] * whole.fixed[name]
            values[name] = type(whole.fixed[name])(float(f"{ours:.6g}"))
        if (
            values := within({k: whole.space[k] for k in values if k in whole.space}, values)
        ) not in tried:
            waiting.append(values)
    for values in waiting[: max(0, int(min(count - len(tried), len(waiting))))][
        group.rank :: group.size
    ]:
        if time.monotonic() < deadline:
            whole.run(deadline, values)


def _write_best(request: Request, named: Mapping[str, str], whole: Stage) -> dict[str, Any]:
    trials = whole.best()
    best = {"model": model_name(request.kind or ComplEx), **whole.fixed, **named}
    best |= trials[0].params if trials else {}
    note = "No trial came to its end, so these are the defaults."
    if trials:
        count, mrr = len(whole.ended()), trials[0].value
        note = f"The best of {count} trials on the whole graph, with a validation MRR of {mrr:.4f}."
    lines = [
        f"{k.replace('_', '-')} = {json.dumps(v, ensure_ascii=False)}"
        for k, v in best.items()
        if v is not None
    ]
    (request.out / BEST).write("\n".join([f"# {note}", *lines, ""]).encode())
    say(f"{note} Train with --config {request.out / BEST}")
    return best


@contextmanager
def _hushed() -> Iterator[None]:
    """Optuna's own messages say less than ours."""
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(level)
