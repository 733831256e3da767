"""One rank's part in a training job, from joining it to the last checkpoint."""

import gc
from contextlib import ExitStack, closing
from dataclasses import asdict, replace

from distkge.data.dataset import find_dataset
from distkge.models import Model
from distkge.models.registry import build_model, find_model, model_name
from distkge.options import TrainOptions
from distkge.parallel.group import Group
from distkge.parallel.join import join
from distkge.store.run import CHECKPOINT, MANIFEST, RESULTS, RunFolder
from distkge.store.shards import saved_parameters
from distkge.support.console import joined, say
from distkge.support.declare import flag
from distkge.support.errors import Interrupted, TrainingError, UserError
from distkge.support.signals import handling
from distkge.training import initial, warm
from distkge.training.checkpoints import Checkpoints
from distkge.training.earlier import earlier_options, opened
from distkge.training.forecast import Outlook
from distkge.training.listeners import Log, Saving, Validation
from distkge.training.progress import Progress
from distkge.training.results import write_results
from distkge.training.runner import epochs
from distkge.training.setup import Request, is_untried, owning, set_up, store_trial
from distkge.training.trainer import Trainer
from distkge.training.trial import Trial

# These may differ by node.
LOCAL_OPTIONS = ("workers", "threads", "memory", "scratch", "device", "quiet")


def run_job(request: Request) -> None:
    with join(request.job) as group, ExitStack() as stack:
        _check_agreement(request, group)
        with group.sharing_errors():
            kind = request.kind or _stored_kind(request)
        group.on_rank_zero(lambda: stack.enter_context(owning(request.out)))
        token = group.on_rank_zero(lambda: set_up(request, kind))
        with group.sharing_errors():
            run = _open(request, token, group)
            trial = is_untried(run, request) and Trial.afforded(run.options, kind, run.dataset)
        if trial:
            found = trial.run(run.dataset, kind, run.options, request.job, group)
            group.on_rank_zero(lambda: store_trial(run, found))
            run = RunFolder(run.folder)
        run.options = replace(run.options, loss=request.given.get("loss", run.options.loss))
        latest = run.checkpoint["latest"]
        progress = Progress(**latest["progress"]) if latest else Progress()
        progress.aim(run.options)
        model, workspace = build_model(kind, run.options), 0
        if progress.finished and progress.is_over:
            say(f"{run.folder} is finished, after {progress.epoch} epochs")
        else:
            group.on_rank_zero((run.folder / RESULTS).remove)
            with Trainer(run.dataset, model, run.options, request.job, group, progress) as trainer:
                _load(run, trainer)
                _train(run, trainer, request)
            workspace = trainer.plan.workspace
            del trainer
            gc.collect()  # the tables make way
        if not group.on_rank_zero(lambda: _has_results(run)):
            write_results(RunFolder(run.folder), model, request.job, group, workspace)


def _has_results(run: RunFolder) -> bool:
    return (run.folder / RESULTS).exists() and run.results()["options"] == run.manifest["options"]


def _stored_kind(request: Request) -> type[Model]:
    """With no model named: that of the run to resume or to start from, or else the default."""
    source = (
        str(request.out) if (request.out / CHECKPOINT).exists() else request.given.get("init_from")
    )
    name = (earlier_options(source) if source else {}).get("model", TrainOptions().model)
    if name.startswith("custom:"):
        raise UserError(f"{source} has a model of your own; name it with --model FILE.py:CLASS")
    return find_model(name)


def _check_agreement(request: Request, group: Group) -> None:
    with group.sharing_errors():
        dataset = find_dataset(request.data)
    shared = {**request.given, **asdict(request.job), **request.importing.chosen()}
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


def _load(run: RunFolder, trainer: Trainer) -> None:
    """Say what will be trained, and fill the tables: to resume, to start warm, or afresh."""
    options, group, plan, progress = run.options, trainer.group, trainer.plan, trainer.progress
    say(joined({"workers": group.size, "device": group.device.type, **run.dataset.info()}))
    say(f"options: {joined({k: v for k, v in asdict(options).items() if v is not None})}")
    say(f"plan: {plan.describe()}")
    if progress.plan != plan.signature:  # other workers take other steps
        progress.plan = plan.signature
        progress.start_epoch()
    if latest := run.checkpoint["latest"]:
        say(f"resuming in epoch {progress.epoch + 1}, after {progress.edges:,} of its edges")
        trainer.load(initial.saved(run.folder, latest, trainer))
        with group.sharing_errors():
            trainer.parameters.load(
                saved_parameters(run.folder, latest, "parameters", "parameters.state")
            )
    elif options.init_from:
        with opened(options.init_from, group) as earlier:
            warm.start(run, earlier, initial.fresh(trainer), trainer)
    else:
        trainer.load(initial.fresh(trainer))
    for name, frozen in warm.frozen(run).items():
        trainer.tables[name].freeze(frozen)


def _train(run: RunFolder, trainer: Trainer, request: Request) -> None:
    checkpoints, progress, job = Checkpoints(run, trainer), trainer.progress, request.job
    saving = Saving(trainer, checkpoints, job.checkpoint_seconds)
    validation, log = (
        Validation(run, trainer, checkpoints),
        Log(run, trainer, job.tensorboard, request.callbacks),
    )
    progress.finished = False
    with handling(saving.stop), closing(checkpoints):
        try:
            list(epochs(trainer, [saving, validation, Outlook(run.dataset, trainer, job), log]))
        except TrainingError:  # all ranks have it, and what was saved before it is sound
            checkpoints.finish()
            raise
        progress.finished = True
        checkpoints.save(latest=True, valid_mrr=validation.last_gain, now=True)
    if progress.epoch < run.options.epochs:
        say(f"ended early: {run.options.patience} validations in a row had brought no gain")
    if saving.stop.number:
        raise Interrupted(saving.stop.number)
