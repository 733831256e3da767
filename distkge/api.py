"""The Python interface, which the command line is built on. Heavy imports wait for a call."""

import dataclasses
import inspect
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from typing import TYPE_CHECKING, Any

from distkge.importing.options import IN_MEMORY, ImportOptions
from distkge.options import SCORING, JobOptions, TrainOptions
from distkge.parallel.launch import is_launched, launch
from distkge.support.console import silenced
from distkge.support.declare import build, parse_bandwidth, parse_size, split_options
from distkge.support.errors import UserError

if TYPE_CHECKING:
    import pyarrow as pa

    from distkge.data.dataset import Dataset
    from distkge.models import Model
    from distkge.run import Run
    from distkge.training.setup import Request

PathLike = str | os.PathLike[str]
Callback = Callable[[dict[str, Any]], object]
CODE = ("model", "loss")  # the options that may be a class or a function


def prepare(source: Any, out: PathLike, *, quiet: bool = False, **options: Any) -> "Dataset":
    """Import triples as a dataset in the folder `out`.

    `source` is a file, glob, folder or URL, a benchmark's name, an Arrow table, a pandas or Polars
    frame, or a list of (head, relation, tail). The options are those of `ImportOptions`.
    """
    from distkge.data.dataset import Dataset
    from distkge.importing.prepare import prepare

    importing = build(ImportOptions, options)
    with silenced(quiet):
        if not is_launched():
            return prepare(source, out, importing)
        from distkge.parallel.join import join

        with join(JobOptions(device="cpu")) as group:
            group.on_rank_zero(lambda: prepare(source, out, importing).fingerprint)
    return Dataset(out)


def train(
    data: Any,
    out: PathLike,
    *,
    model: "str | type[Model] | None" = None,
    recipe: str | None = None,
    config: PathLike | None = None,
    callbacks: Sequence[Callback] = (),
    **options: Any,
) -> "Run":
    """Train in the folder `out`, or resume the run that is there.

    `data` is a prepared dataset, or anything that `prepare` takes. The options are those of
    `TrainOptions`, `JobOptions` and `ImportOptions`; they override the recipe or the TOML config.
    Each of the `callbacks` gets each epoch's metrics: in this process, or under torchrun on rank 0.
    """
    values = gather_options(recipe, config, {**options, "model": model})
    fit(data, out, values, callbacks)
    return load(out, **{name: values[name] for name in ("model", *SCORING) if name in values})


def load(
    run: PathLike,
    *,
    model: "str | type[Model] | None" = None,
    device: str = "auto",
    memory: str | None = None,
    plain: bool = False,
    quiet: bool = False,
    labels: PathLike | None = None,
) -> "Run":
    """Open a run. One with a model of your own needs `model` to score: a run holds no code.

    `labels` is a table of entities' names and readable labels, to show beside the answers.
    """
    from distkge.run import Run

    job = {"device": device, "memory": memory, "plain": plain, "quiet": quiet}
    return Run(run, model, build(JobOptions, job), labels)


def tune(
    data: Any,
    out: PathLike,
    *,
    seconds: float | None = None,
    trials: int | None = None,
    space: PathLike | Mapping[str, Any] | None = None,
    recipe: str | None = None,
    config: PathLike | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Search for good options on the validation split, in the folder `out`, or go on with that.

    The `options` are those of `train`, and stay fixed. Returns the best, as in `out`/best.toml.
    """
    values = gather_options(recipe, config, options)
    given, job, importing = _sorted(values)
    if _needs_launch(job):
        budget = {"seconds": seconds, "trials": trials, "space": space}
        with _portable(data, values, importing, job) as (data, values):
            return launch(
                f"{__name__}:tune", {"data": data, "out": out, **budget, **values}, job.workers or 1
            )
    from distkge.tuning.search import search

    with silenced(job.quiet):
        request = _request(data, out, values, given, job, importing)
        return search(request, _as_text(values, False), space, seconds, trials)


def compare(runs: Sequence[PathLike]) -> "pa.Table":
    """A row for each set of runs that differ only in their seeds, with the options that differ."""
    from distkge.outputs.comparison import compare

    return compare(runs)


def gather_options(
    recipe: str | None, config: PathLike | None, options: Mapping[str, Any]
) -> dict[str, Any]:
    from distkge.recipes import read_config, read_recipe

    layers = read_recipe(recipe) if recipe else {}, read_config(config) if config else {}, options
    return {k.replace("-", "_"): v for layer in layers for k, v in layer.items() if v is not None}


def fit(
    data: Any, out: PathLike, values: Mapping[str, Any], callbacks: Sequence[Callback] = ()
) -> None:
    """Train here, as a rank of a job or alone; or on workers that are started for it."""
    values = {**_earlier_import_options(data, out), **values}
    given, job, importing = _sorted(values)
    if _needs_launch(job):
        relay = _relay(out, callbacks)
        with _portable(data, values, importing, job) as (data, values):
            call = {"data": data, "out": out, "values": values}
            launch(f"{__name__}:fit", call, job.workers or 1, relay)
        relay(True)
        return
    from distkge.training.job import run_job

    with silenced(job.quiet):
        request = _request(data, out, values, given, job, importing)
        run_job(dataclasses.replace(request, callbacks=callbacks))


def bench(
    data: PathLike | Sequence[int],
    folder: PathLike,
    values: Mapping[str, Any],
    nodes: Sequence[int] = (),
) -> dict[str, Any]:
    """Time training on a graph, or on one of [entities, relations, edges] generated in `folder`.

    With a `link` among the values, it also predicts an epoch on each number of `nodes`.
    """
    given, job, importing = _sorted(values)
    if "init_from" in given:
        raise UserError("bench times new tables; leave out --init-from")
    if _needs_launch(job):
        call = {"data": data, "folder": folder, "values": values, "nodes": nodes}
        return launch(f"{__name__}:bench", call, job.workers or 1)
    from distkge.models.registry import find_model
    from distkge.parallel.join import join
    from distkge.training.bench import bring_graph, measure

    request = _request(data, folder, values, given, job, importing)
    kind, given = request.kind or find_model(TrainOptions().model), dict(request.given)
    with silenced(job.quiet), join(job) as group:
        return measure(bring_graph(data, folder, importing, group), kind, given, job, group, nodes)


def _earlier_import_options(data: Any, out: PathLike) -> dict[str, Any]:
    """Those of the run to resume, if it is given raw input again."""
    from distkge.data.dataset import Dataset, find_dataset
    from distkge.store.run import CHECKPOINT, DATASET
    from distkge.support.storage import Location

    if not (Location.of(out) / CHECKPOINT).exists() or find_dataset(data):
        return {}
    options = Dataset(Location.of(out) / DATASET).manifest.get("options", {})
    return {name: value for name, value in options.items() if value != IN_MEMORY}


def _request(
    data: Any,
    out: PathLike,
    values: Mapping[str, Any],
    given: dict[str, Any],
    job: JobOptions,
    importing: ImportOptions,
) -> "Request":
    from distkge.models.registry import find_loss, find_model
    from distkge.support.storage import Location
    from distkge.training.setup import Request

    data = os.fspath(data) if isinstance(data, os.PathLike) else data
    kind = find_model(values["model"]) if "model" in values else None
    given = given | ({"loss": find_loss(values["loss"])} if "loss" in values else {})
    return Request(data, Location.of(out), kind, given, job, importing)


def _relay(out: PathLike, callbacks: Sequence[Callback]) -> Callable[..., None]:
    """A function that hands the callbacks the epochs that workers have logged since it last did."""
    from distkge.store.run import read_metrics, saved_epochs

    done, looked = saved_epochs(out) if callbacks else 0, time.monotonic()
    unsaved = read_metrics(out)[done:] if callbacks else []  # a killed job's, to be trained again

    def relay(is_last: bool = False) -> None:
        nonlocal done, looked
        if callbacks and (is_last or time.monotonic() > looked + 1):
            lines = [line for line in read_metrics(out)[done:] if line not in unsaved]
            for line, callback in product(lines, callbacks):
                callback(line)
            done, looked = done + len(lines), time.monotonic()

    return relay


def _sorted(values: Mapping[str, Any]) -> tuple[dict[str, Any], JobOptions, ImportOptions]:
    """The TrainOptions that were given, but for the model and the loss; and the rest."""
    rest = {name: value for name, value in values.items() if name not in CODE}
    given, for_job, for_import = split_options(rest, TrainOptions, JobOptions, ImportOptions)
    job = JobOptions(**for_job)
    if job.link is not None:
        parse_bandwidth(job.link)
    if job.memory is not None:
        parse_size(job.memory)
        if _is_on_a_card(job):  # then it says nothing of the host, where the import runs
            del for_import["memory"]
    return given, job, ImportOptions(**for_import)


def _is_on_a_card(job: JobOptions) -> bool:
    import torch

    return job.device != "cpu" and torch.cuda.is_available()


def _needs_launch(job: JobOptions) -> bool:
    """Whether `--workers` asks for processes that are not there yet."""
    if is_launched() and job.workers not in (None, int(os.environ["WORLD_SIZE"])):
        raise UserError("torchrun sets the number of workers; leave out --workers")
    return not is_launched() and (job.workers or 1) > 1


@contextmanager
def _portable(
    data: Any, values: Mapping[str, Any], importing: ImportOptions, job: JobOptions
) -> Iterator[tuple[PathLike, dict[str, Any]]]:
    """Data and options as other processes can take them."""
    from distkge.data.dataset import Dataset

    values = {**values, **_as_text(values, True)}
    if isinstance(data, Dataset):
        yield str(data.folder), values
    elif isinstance(data, str | os.PathLike) and not importing.in_memory():
        yield data, values
    else:
        from distkge.importing.prepare import prepare

        with silenced(job.quiet), tempfile.TemporaryDirectory(prefix="distkge-") as folder:
            prepare(data, folder, importing)
            used = {field.name for field in dataclasses.fields(importing)} - {"memory"}
            yield folder, {name: value for name, value in values.items() if name not in used}


def _as_text(values: Mapping[str, Any], required: bool) -> dict[str, str]:
    """The model and the loss as FILE.py:NAME, unless they are named already or lie in no file."""
    found = {}
    for name, code in ((name, values[name]) for name in CODE if name in values):
        module, own = inspect.getmodule(code), getattr(code, "__qualname__", "<")
        if isinstance(code, str):
            found[name] = code
        elif module and module.__name__.startswith("distkge.models."):
            found[name] = own.lower()
        elif os.path.isfile(file := getattr(module, "__file__", "")) and "<" not in own:
            found[name] = f"{file}:{own}"
        elif required:
            raise UserError(f"for several workers, define {own} at the top level of a .py file")
    return found
