"""The commands that make and describe datasets and runs."""

import tempfile
from typing import Any

from distkge import api
from distkge.cli.flags import Parser, add_json, add_options, command, show
from distkge.importing.options import ImportOptions
from distkge.options import JobOptions, TrainOptions
from distkge.support.declare import build
from distkge.support.errors import UserError

DATA = "a prepared dataset, files of triples, 'demo', or a benchmark's name such as fb15k-237"


def add_commands(commands: Any) -> None:
    parser = command(commands, "prepare", prepare)
    parser.add_argument("source", metavar="INPUT", help="a file, glob, folder or URL of triples")
    parser.add_argument("--out", required=True, metavar="DATASET", help="the folder to make")
    add_options(parser, "import options", ImportOptions)

    parser = command(commands, "train", train)
    parser.add_argument("data", metavar="DATA", help=DATA)
    parser.add_argument("--out", required=True, metavar="RUN", help="the folder to make or resume")
    add_training(parser)
    add_options(parser, "import options, for raw input", ImportOptions, without=["memory"])

    parser = command(commands, "info", info)
    parser.add_argument("folder", metavar="DATASET|RUN")
    add_json(parser)

    parser = command(commands, "patterns", patterns)
    parser.add_argument("data", metavar="DATA", help=DATA)
    add_json(parser)
    add_options(parser, "import options, for raw input", ImportOptions)


def add_training(parser: Parser) -> None:
    parser.add_argument("--recipe", metavar="NAME", help="named options, such as rotate-fb15k-237")
    parser.add_argument("--config", metavar="FILE.toml", help="options from a file; flags win")
    add_options(parser, "what is learnt (defaults suit the model and the graph)", TrainOptions)
    add_options(parser, "where and how", JobOptions)


def training_options(values: dict[str, Any]) -> dict[str, Any]:
    return api.gather_options(values.pop("recipe", None), values.pop("config", None), values)


def prepare(values: dict[str, Any]) -> None:
    """Import triples as a dataset."""
    api.prepare(**values)


def train(values: dict[str, Any]) -> None:
    """Train embeddings, or resume a run."""
    api.fit(values.pop("data"), values.pop("out"), training_options(values))


def info(values: dict[str, Any]) -> None:
    """Describe a dataset or a run."""
    from distkge.data.dataset import find_dataset
    from distkge.store.run import MANIFEST, RunFolder
    from distkge.support.storage import Location

    folder = values["folder"]
    found = RunFolder(folder) if (Location.of(folder) / MANIFEST).exists() else find_dataset(folder)
    if not found:
        raise UserError(f"{folder} is neither a prepared dataset nor a run")
    show(found.info(), values["json"])


def patterns(values: dict[str, Any]) -> None:
    """Find symmetric, antisymmetric, inverse and composed relations."""
    from distkge.data.patterns import find_patterns
    from distkge.importing.prepare import open_or_prepare

    data, as_json = values.pop("data"), values.pop("json")
    importing = build(ImportOptions, values)
    with tempfile.TemporaryDirectory(prefix="distkge-") as folder:
        report = find_patterns(open_or_prepare(data, folder, importing))
    show(report.patterns, as_json, report.text())
