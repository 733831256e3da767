"""The Python interface, which the command line is built on. Heavy imports wait for a call."""

import dataclasses
import inspect
import os
import tempfile
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from distkge.importing.options import IN_MEMORY, ImportOptions
from distkge.options import SCORING, JobOptions, TrainOptions
from distkge.parallel.launch import is_launched, launch
from distkge.support.console import silenced
from distkge.support.declare import build, parse_bandwidth, parse_size, split_options
from distkge.support.errors import UserError

if TYPE_CHECKING:
    from distkge.data.dataset import Dataset
    from distkge.models import Model
    from distkge.run import Run

PathLike = str | os.PathLike[str]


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
    **options: Any,
) -> "Run":
    """Train in the folder `out`, or resume the run that is there.

    `data` is a prepared dataset, or anything that `prepare` takes. The options are those of
    `TrainOptions`, `JobOptions` and `ImportOptions`; they override the recipe or the TOML config.
    """
    values = gather_options(recipe, config, {**options, "model": model})
    fit(data, out, values)
    return load(out, **{name: values[name] for name in ("model", *SCORING) if name in values})


def load(
    run: PathLike,
    *,
    model: "str | type[Model] | None" = None,
    device: str = "auto",
    memory: str | None = None,
    plain: bool = False,
    quiet: bool = False,
) -> "Run":
    """Open a run. One with a model of your own needs `model` to score: a run holds no code."""
    from distkge.run import Run

    job = {"device": device, "memory": memory, "plain": plain, "quiet": quiet}
    return Run(run, model, build(JobOptions, job))


def gather_options(
    recipe: str | None, config: PathLike | None, options: Mapping[str, Any]
) -> dict[str, Any]:
    from distkge.recipes import read_config, read_recipe

    layers = read_recipe(recipe) if recipe else {}, read_config(config) if config else {}, options
    return {k.replace("-", "_"): v for layer in layers for k, v in layer.items() if v is not None}


def fit(data: Any, out: PathLike, values: Mapping[str, Any]) -> None:
    """Train here, as a rank of a job or alone; or on workers that are started for it."""
    values = {**_earlier_import_options(data, out), **values}
    model, given, job, importing = _sorted(values)
    if _needs_launch(job):
        with silenced(job.quiet), tempfile.TemporaryDirectory(prefix="distkge-") as folder:
            data, values = _portable(data, values, importing, folder)
            call = {"data": data, "out": out, "values": {**values, "model": _model_spec(model)}}
            launch(f"{__name__}:fit", call, job.workers or 1)
        return
    from distkge.models.registry import find_model
    from distkge.support.storage import Location
    from distkge.training.job import run_job
    from distkge.training.setup import Request

    data = os.fspath(data) if isinstance(data, os.PathLike) else data
    kind = None if model is None else find_model(model)
    with silenced(job.quiet):
        run_job(Request(data, Location.of(out), kind, given, job, importing))


def bench(
    data: PathLike | Sequence[int],
    folder: PathLike,
    values: Mapping[str, Any],
    nodes: Sequence[int] = (),
) -> dict[str, Any]:
    """Time training on a graph, or on one of [entities, relations, edges] generated in `folder`.

    With a `link` among the values, it also predicts an epoch on each number of `nodes`.
    """
    model, given, job, importing = _sorted(values)
    if _needs_launch(job):
        call = {"data": data, "folder": folder, "values": values, "nodes": nodes}
        return launch(f"{__name__}:bench", call, job.workers or 1)
    from distkge.models.registry import find_model
    from distkge.parallel.join import join
    from distkge.training.bench import bring_graph, measure

    kind = find_model(model or TrainOptions().model)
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


def _sorted(values: Mapping[str, Any]) -> tuple[Any, dict[str, Any], JobOptions, ImportOptions]:
    """The model, the other TrainOptions that were given, and the rest."""
    rest = {name: value for name, value in values.items() if name != "model"}
    given, for_job, for_import = split_options(rest, TrainOptions, JobOptions, ImportOptions)
    job = JobOptions(**for_job)
    if job.link is not None:
        parse_bandwidth(job.link)
    if job.memory is not None:
        parse_size(job.memory)
        if _is_on_a_card(job):  # then it says nothing of the host, where the import runs
            del for_import["memory"]
    return values.get("model"), given, job, ImportOptions(**for_import)


def _is_on_a_card(job: JobOptions) -> bool:
    import torch

    return job.device != "cpu" and torch.cuda.is_available()


def _needs_launch(job: JobOptions) -> bool:
    """Whether `--workers` asks for processes that are not there yet."""
    if is_launched() and job.workers not in (None, int(os.environ["WORLD_SIZE"])):
        raise UserError("torchrun sets the number of workers; leave out --workers")
    return not is_launched() and (job.workers or 1) > 1


def _portable(
    data: Any, values: Mapping[str, Any], importing: ImportOptions, folder: str
) -> tuple[PathLike, Mapping[str, Any]]:
    """Data that other processes can open, with the options that still apply to it."""
    if isinstance(data, str | os.PathLike) and not importing.in_memory():
        return data, values
    from distkge.data.dataset import Dataset
    from distkge.importing.prepare import prepare

    if isinstance(data, Dataset):
        return str(data.folder), values
    prepare(data, folder, importing)
    used = {field.name for field in dataclasses.fields(importing)} - {"memory"}
    return folder, {name: value for name, value in values.items() if name not in used}


def _model_spec(model: Any) -> str | None:
    """A model as text that a worker can load."""
    if model is None or isinstance(model, str):
        return model
    from distkge.models.registry import BUILT_IN, find_model, model_name

    if find_model(model) in BUILT_IN.values():
        return model_name(model)
    file = getattr(inspect.getmodule(model), "__file__", "")
    if not os.path.isfile(file) or "<locals>" in model.__qualname__:
        raise UserError(
            f"for several workers, define {model.__name__} at the top level of a .py file"
        )
    return f"{file}:{model.__name__}"
