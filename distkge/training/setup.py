"""Makes a run folder, or reopens one to resume it. Rank 0 does this alone."""

import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from filelock import FileLock, Timeout

from distkge.data import dataset as datasets
from distkge.data.dataset import Dataset, find_dataset
from distkge.data.options import ImportOptions
from distkge.declare import flag
from distkge.errors import UserError
from distkge.models import Model
from distkge.models.registry import build_model, model_name
from distkge.options import ADJUSTABLE, JobOptions, TrainOptions
from distkge.storage import Location, claim, write_manifest
from distkge.store.run import CHECKPOINT, DATASET, MANIFEST, RunFolder
from distkge.training import warm
from distkge.training.checks import check
from distkge.training.defaults import choose

LOCK_SECONDS = 5  # the workers of a job that was just killed may take a moment to go


@dataclass(frozen=True)
class Request:
    """A call of `train`."""

    data: Any
    out: Location
    kind: type[Model] | None  # None if no model was named
    given: Mapping[str, Any]  # the TrainOptions that were set
    job: JobOptions
    importing: ImportOptions


@contextmanager
def owning(folder: Location) -> Iterator[None]:
    """Claim the folder, and on a local disk keep a second job out of it."""
    claim(folder, "run")
    if not folder.is_local:
        yield
        return
    lock = FileLock((folder / ".lock").path)
    try:
        lock.acquire(LOCK_SECONDS)
    except Timeout:
        raise UserError(
            f"another job is training {folder}; stop it, or choose another --out"
        ) from None
    try:
        yield
    finally:
        lock.release()


def set_up(request: Request, kind: type[Model]) -> str:
    """Write the run's manifest, and return a token that the other ranks must find in it."""
    folder, given, earlier = request.out, request.given, None
    before = RunFolder(folder) if (folder / CHECKPOINT).exists() else None
    if before:
        if not _is_same_input(request, before.dataset):
            raise UserError(f"{folder} was trained on other input; choose another --out")
        options = _resumed(request, before, kind)
    else:  # nothing has been learnt here, so anything may change
        if "init_from" in given:
            earlier = RunFolder(given["init_from"])
            given = warm.inherit({**given, "model": model_name(kind)}, earlier)
        options = choose(given, kind, _bring_dataset(request))
    model = build_model(kind, options)
    check(options, request.job, model)
    if before and model.relation_width != before.model["relation_width"]:
        raise UserError(
            f"{kind.__name__} has changed its relation_width since {folder} was trained"
        )
    facts = {
        "name": options.model,
        "formula": model.formula,
        "comparator": model.comparator.value,
        "complex": model.is_complex,
        "margin": model.margin,
        "relation_width": model.relation_width,
        "relation_layout": model.relation_layout,
    }
    token = uuid.uuid4().hex
    identity = {"id": before.manifest["id"] if before else token, "token": token}
    write_manifest(
        folder / MANIFEST, "run", {**identity, "options": asdict(options), "model": facts}
    )
    if earlier:
        warm.match(RunFolder(folder), earlier)
    return token


def _resumed(request: Request, run: RunFolder, kind: type[Model]) -> TrainOptions:
    given = {**request.given, "model": model_name(kind)}
    for name, value in given.items():
        stored = getattr(run.options, name)
        if name not in ADJUSTABLE and value != stored:
            raise UserError(
                f"{run.folder} was trained with {flag(name)} {stored}, which cannot change to"
                f" {value}; choose another --out"
            )
    return replace(run.options, **given)


def _is_same_input(request: Request, ours: Dataset) -> bool:
    if theirs := find_dataset(request.data):
        return theirs.fingerprint == ours.fingerprint
    from distkge.data.prepare import input_fingerprint

    return input_fingerprint(request.data, request.importing) == ours.manifest["input"]


def _bring_dataset(request: Request) -> Dataset:
    """Give the run its own dataset, so that it works wherever it is moved."""
    target, source = request.out / DATASET, find_dataset(request.data)
    if source and replace(request.importing, memory=None) != ImportOptions():
        raise UserError(f"{source.folder} is prepared already, so import options do not apply")
    if (target / datasets.MANIFEST).exists():
        if _is_same_input(request, Dataset(target)):
            return Dataset(target)
        (target / datasets.MANIFEST).remove()
        target.remove()
    if not source:
        from distkge.data.prepare import prepare

        return prepare(request.data, target, request.importing)
    claim(target, "dataset")
    for name in [*source.manifest["files"], datasets.MANIFEST]:
        _copy(source.folder / name, target / name)
    return Dataset(target)


def _copy(source: Location, target: Location) -> None:
    if not source.exists():
        raise UserError(f"{source} is missing; prepare the dataset again")
    if source.is_local and target.is_local:
        with suppress(OSError):  # across file systems, or where there are no hard links
            os.makedirs(os.path.dirname(target.path), exist_ok=True)
            os.link(source.path, target.path)
            return
    with source.open() as reader, target.create() as writer:
        shutil.copyfileobj(reader, writer, 1 << 23)
