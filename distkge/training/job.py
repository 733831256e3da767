"""One rank's part in a training job, from joining it to the last checkpoint."""

import gc
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from distkge.console import say
from distkge.data.dataset import find_dataset
from distkge.declare import flag
from distkge.errors import UserError
from distkge.inference.ranking import Ranking, glance_limit, summarize, triples_to_rank
from distkge.inference.scoring import Scorer
from distkge.models import Model
from distkge.models.registry import build_model, find_model, model_name
from distkge.options import TrainOptions
from distkge.parallel.group import Group
from distkge.parallel.join import join
from distkge.store.run import CHECKPOINT, MANIFEST, RunFolder, pinned
from distkge.training import initial, warm
from distkge.training.loop import Loop
from distkge.training.plan import Plan, make_plan
from distkge.training.progress import Progress
from distkge.training.setup import Request, owning, set_up
from distkge.training.trainer import Trainer

LOCAL_OPTIONS = (
    "workers",
    "threads",
    "memory",
    "scratch",
    "device",
    "quiet",
)  # these may differ by node


def run_job(request: Request) -> None:
    with join(request.job) as group, ExitStack() as stack:
        _check_agreement(request, group)
        with group.together():
            kind = request.kind or _stored_kind(request)
        group.first(lambda: stack.enter_context(owning(request.out)))
        token = group.first(lambda: set_up(request, kind))
        with group.together():
            run = _open(request, token, group)
        latest = run.checkpoint["latest"]
        progress = Progress(**latest["progress"]) if latest else Progress()
        progress.aim(run.options)
        if progress.finished and progress.is_over:
            say(f"{run.folder} is finished, after {progress.epoch} epochs")
            return
        model = build_model(kind, run.options)
        workspace = _train(run, model, progress, request, group).workspace
        if run.options.eval_every:
            gc.collect()  # the tables make way
            run = RunFolder(run.folder)
            _test(run, Scorer.of_run(run, model, request.job, group, workspace))


def _stored_kind(request: Request) -> type[Model]:
    """With no model named: that of the run to resume or to start from, or else the default."""
    source = request.out if (request.out / CHECKPOINT).exists() else request.given.get("init_from")
    name = (RunFolder(source).options if source else TrainOptions()).model
    if name.startswith("custom:"):
        raise UserError(f"{source} has a model of your own; name it with --model FILE.py:CLASS")
    return find_model(name)


def _check_agreement(request: Request, group: Group) -> None:
    with group.together():
        dataset = find_dataset(request.data)
    shared = {**request.given, **asdict(request.job), **asdict(request.importing)}
    mine = {flag(name): value for name, value in shared.items() if name not in LOCAL_OPTIONS}
    mine["--model"] = request.kind and model_name(request.kind)
    # Raw input need only exist on rank 0, so it is compared by name.
    name = str(request.data) if isinstance(request.data, str) else "in memory"
    mine["DATA"] = f"the dataset {dataset.fingerprint[:12]}" if dataset else name
    first, *others = group.gather(mine)
    for rank, theirs in enumerate(others, 1):
        for key in sorted(first.keys() | theirs.keys()):
            if first.get(key) != theirs.get(key):
                raise UserError(
                    f"the ranks disagree on {key}: {first.get(key, 'unset')} on rank 0,"
                    f" {theirs.get(key, 'unset')} on rank {rank}"
                )


def _open(request: Request, token: str, group: Group) -> RunFolder:
    run = RunFolder(request.out) if (request.out / MANIFEST).exists() else None
    if not run or run.manifest["token"] != token:
        raise UserError(
            f"rank {group.rank} does not see the {request.out} that rank 0 wrote; give --out a"
            " shared folder, or an object store such as s3://"
        )
    _ = run.checkpoint, run.dataset.cells("train")  # read here, where all ranks share an error
    return run


def _train(
    run: RunFolder, model: Model, progress: Progress, request: Request, group: Group
) -> Plan:
    options, dataset, latest = run.options, run.dataset, run.checkpoint["latest"]
    plan = make_plan(dataset, model, options, request.job, group)
    say(_joined({"workers": group.size, "device": group.device.type, **dataset.info()}))
    say(f"options: {_joined({k: v for k, v in asdict(options).items() if v is not None})}")
    say(f"plan: {plan.describe()}")
    if progress.plan != plan.signature:  # other workers take other steps
        progress.plan = plan.signature
        progress.start_epoch()
    with Trainer(dataset, model, options, request.job, plan, group) as trainer:
        if latest:
            say(f"resuming in epoch {progress.epoch + 1}, after {progress.edges:,} of its edges")
            trainer.load(
                initial.saved(run.folder, latest, trainer), progress.epoch, progress.window
            )
        elif options.init_from:
            with pinned(options.init_from) as earlier:
                earlier.checkpoint = group.first(lambda: earlier.checkpoint)
                trainer.load(warm.start(run, earlier, initial.fresh(model, trainer), trainer))
        else:
            trainer.load(initial.fresh(model, trainer))
        if options.freeze:
            trainer.freeze(warm.frozen(run))
        trainer.updates = progress.updates
        Loop(run, trainer, progress, request.job).run()
    return plan


def _test(run: RunFolder, scorer: Scorer) -> None:
    limit = glance_limit(run.options, run.dataset)
    triples, _ = triples_to_rank(run, "test", limit)
    if not len(triples):
        say("there are no test triples, and so no scores")
        return
    scores = summarize(Ranking(run.dataset, triples).ranks(scorer))
    which = f"{'a sample of ' * (len(triples) == limit)}{len(triples):,} triples"
    text = "  ".join(f"{name} {value:.4f}" for name, value in scores.items())
    say(f"test, {which}, model of epoch {run.snapshot['epoch']}: {text}")


def _joined(facts: dict[str, Any]) -> str:
    return ", ".join(
        f"{k.replace('_', '-')} {f'{v:g}' if isinstance(v, float) else v}" for k, v in facts.items()
    )
