"""Makes a run folder, or reopens one to resume it. Rank 0 does this alone."""

import hashlib
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from typing import Any

import pyarrow as pa
from filelock import FileLock, Timeout

from distkge.data import dataset as datasets
from distkge.data.dataset import Dataset
from distkge.data.extending import with_entities
from distkge.importing.options import ImportOptions
from distkge.importing.prepare import input_fingerprint, prepare, prepared
from distkge.models import Model
from distkge.models.registry import build_model, model_name
from distkge.options import ADJUSTABLE, JobOptions, TrainOptions
from distkge.parallel.group import Group
from distkge.store.run import CHECKPOINT, DATASET, MANIFEST, METRICS, RESULTS, WARM, RunFolder
from distkge.support.declare import flag
from distkge.support.errors import UserError
from distkge.support.storage import FORMATS, Location, claim, write_manifest
from distkge.training import warm
from distkge.training.checkpoints import clear_snapshots
from distkge.training.checks import check
from distkge.training.defaults import choose
from distkge.training.earlier import Earlier, opened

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
    callbacks: Sequence[Callable[[dict[str, Any]], object]] = ()  # of each epoch's metrics


@contextmanager
def owning(folder: Location, kind: str = "run") -> Iterator[None]:
    """Claim the folder, and on a local disk keep a second job out of it."""
    claim(folder, kind)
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
    folder, source = request.out, request.given.get("init_from")
    for name in MANIFEST, CHECKPOINT, METRICS, RESULTS, WARM:
        (folder / name).clear_drafts()
    before = RunFolder(folder) if (folder / CHECKPOINT).exists() else None
    with opened(source, Group()) if source and not before else nullcontext() as earlier:
        return _set_up(request, kind, before, earlier)


def _set_up(
    request: Request, kind: type[Model], before: RunFolder | None, earlier: Earlier | None
) -> str:
    folder, given = request.out, request.given
    if before:
        if not _is_same_input(request, before.dataset):
            raise UserError(
                f"{folder} was trained on other input or import options; choose another --out"
            )
        options = _resumed(request, before, kind)
        _renew(before)
    else:  # nothing has been learnt here, so anything may change
        if earlier:
            given = warm.inherit({**given, "model": model_name(kind)}, earlier)
        dataset = _bring_dataset(request)
        if earlier and given.get("keep_entities"):
            dataset = _extend(dataset, warm.lacking(dataset, earlier))
        options = choose(given, kind, dataset)
    model = build_model(kind, options)
    check(options, model)
    if before and model.relation_width != before.model["relation_width"]:
        raise UserError(f"{kind.__name__} has another relation_width than it had in {folder}")
    facts = {
        "name": options.model,
        "formula": model.formula,
        "comparator": model.comparator.value,
        "complex": model.is_complex,
        "margin": model.margin,
        "relation_width": model.relation_width,
        "relation_layout": model.relation_layout,
    }
    token, content = uuid.uuid4().hex, {"options": asdict(options), "model": facts}
    trial = {"trial": before and before.manifest.get("trial")}
    identity = {"id": before.manifest["id"] if before else token, "token": token}
    write_manifest(folder / MANIFEST, "run", identity | content | trial)
    if earlier:
        warm.match(RunFolder(folder), earlier)
    return token


def is_untried(run: RunFolder, request: Request) -> bool:
    """Whether the run's regularisation is still only a guess from the graph's counts."""
    return (
        "format" not in run.checkpoint
        and not {"regularization", "init_from"} & request.given.keys()
    )


def store_trial(run: RunFolder, found: dict[str, Any]) -> None:
    options = {**run.manifest["options"], "regularization": found["regularization"]}
    write_manifest(
        run.folder / MANIFEST, "run", {**run.manifest, "options": options, "trial": found}
    )


def _resumed(request: Request, run: RunFolder, kind: type[Model]) -> TrainOptions:
    given = {**request.given, "model": model_name(kind)}
    for name, value in given.items():
        stored = getattr(run.options, name)
        if name == "init_from" and stored and Location.of(value) == Location.of(stored):
            given[name] = value = stored
        if name not in ADJUSTABLE and name in run.manifest["options"] and value != stored:
            raise UserError(
                f"{run.folder} was trained with {flag(name)} {stored}, which cannot change to"
                f" {value}; choose another --out"
            )
    return replace(run.options, **given)


def _is_same_input(request: Request, ours: Dataset) -> bool:
    if theirs := prepared(request.data, request.importing):
        return theirs.fingerprint in (ours.fingerprint, ours.manifest.get("extends"))
    return input_fingerprint(request.data, request.importing) == ours.manifest["input"]


def _bring_dataset(request: Request) -> Dataset:
    """Give the run its own dataset, so that it works wherever it is moved."""
    target, source = request.out / DATASET, prepared(request.data, request.importing)
    if (target / datasets.MANIFEST).exists():
        if _is_same_input(request, Dataset(target)) and "extends" not in Dataset(target).manifest:
            return Dataset(target)
        (target / datasets.MANIFEST).remove()
        target.remove()
    if not source:
        return prepare(request.data, target, request.importing)
    claim(target, "dataset")
    _copy_dataset(source, target)
    return Dataset(target)


def _extend(dataset: Dataset, more: pa.Table) -> Dataset:
    """Give the run's own dataset more entities."""
    with tempfile.TemporaryDirectory(prefix="distkge-") as folder:
        extended = with_entities(dataset, more, Location.of(folder))
        for name in datasets.MANIFEST, *dataset.manifest["files"]:
            (dataset.folder / name).remove()
        _copy_dataset(extended, dataset.folder)
    return Dataset(dataset.folder)


def _renew(run: RunFolder) -> None:
    """Clear what a killed job left, and bring a run of an earlier format up to date."""
    clear_snapshots(run.folder, run.checkpoint)
    if run.checkpoint["format"] == 1:
        dataset = run.dataset
        _copy_dataset(dataset, dataset.folder)  # its hard links become copies
        saved = {**run.checkpoint, "format": FORMATS["checkpoint"], "dataset": dataset.fingerprint}
        write_manifest(run.folder / CHECKPOINT, "checkpoint", saved)


def _copy_dataset(source: Dataset, target: Location) -> None:
    for name, facts in source.manifest["files"].items():
        (target / name).clear_drafts()
        _copy(source.folder / name, target / name, facts["sha256"])
    write_manifest(target / datasets.MANIFEST, "dataset", source.manifest)


def _copy(source: Location, target: Location, sha256: str) -> None:
    if not source.exists():
        raise UserError(f"{source} is missing; prepare the dataset again")
    with source.open() as reader, target.create() as writer:
        digest = hashlib.sha256()
        while piece := reader.read(1 << 23):
            digest.update(piece)
            writer.write(piece)
        if digest.hexdigest() != sha256:
            raise UserError(f"{source} is damaged or has been changed; prepare the dataset again")
