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
COMMON = (
    "model",
    "dim",
    "epochs",
    "loss",
    "regularization",
    "lr",
    "batch_size",
    "negatives",
    "seed",
)


def add_commands(commands: Any) -> None:
    parser = command(commands, "prepare", prepare)
    parser.add_argument("source", metavar="INPUT", help="a file, glob, folder or URL of triples")
    parser.add_argument("--out", required=True, metavar="DATASET", help="the folder to make")
    add_options(parser, "import options", ImportOptions)

    parser = command(commands, "train", train)
    parser.add_argument("data", metavar="DATA", help=DATA)
    parser.add_argument("--out", required=True, metavar="RUN", help="the folder to make or resume")
    parser.add_argument("--json", action="store_true", help="at the end, print RUN/results.json")
    add_training(parser)
    add_options(parser, "import options, for raw input", ImportOptions, without=["memory"])

    parser = command(commands, "tune", tune)
    parser.add_argument("data", metavar="DATA", help=DATA)
    parser.add_argument(
        "--out", required=True, metavar="STUDY", help="the folder to make or resume"
    )
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--seconds", type=float, metavar="S", help="search for so long")
    budget.add_argument("--trials", type=int, metavar="N", help="or until N trials (default: 30)")
    space = (
        "what to vary (default: the main options, around their defaults); those given stay fixed"
    )
    parser.add_argument("--space", metavar="FILE.toml", help=space)
    add_training(parser)
    add_options(parser, "import options, for raw input", ImportOptions, without=["memory"])

    parser = command(commands, "compare", compare)
    parser.add_argument("runs", metavar="RUN", nargs="+", help="finished runs")
    parser.add_argument("--csv", action="store_true", help="print CSV")
    add_json(parser)

    parser = command(commands, "info", info)
    parser.add_argument("folder", metavar="DATASET|RUN", help="a folder that prepare or train made")
    add_json(parser)

    parser = command(commands, "patterns", patterns)
    parser.add_argument("data", metavar="DATA", help=DATA)
    add_json(parser)
    add_options(parser, "import options, for raw input", ImportOptions)


def add_training(parser: Parser) -> None:
    parser.add_argument("--recipe", metavar="NAME", help="named options, such as rotate-fb15k-237")
    parser.add_argument("--config", metavar="FILE.toml", help="options from a file; flags win")
    add_options(parser, "common options", TrainOptions, only=COMMON)
    add_options(parser, "where and how", JobOptions)
    add_options(parser, "more of what is learnt", TrainOptions, without=COMMON)


def training_options(values: dict[str, Any]) -> dict[str, Any]:
    return api.gather_options(values.pop("recipe", None), values.pop("config", None), values)


def prepare(values: dict[str, Any]) -> None:
    """Import triples as a dataset."""
    api.prepare(**values)


def train(values: dict[str, Any]) -> None:
    """Train embeddings, or resume a run."""
    data, out, as_json = (values.pop(name) for name in ("data", "out", "json"))
    api.fit(data, out, training_options(values))
    if as_json:
        from distkge.store.run import RunFolder

        show(RunFolder(out).results(), True)


def tune(values: dict[str, Any]) -> None:
    """Search for good options on the validation split, and write them to STUDY/best.toml."""
    api.tune(**values)


def compare(values: dict[str, Any]) -> None:
    """Tabulate runs by the options that differ, with the mean and spread over seeds."""
    from distkge.outputs import listing

    table = api.compare(values["runs"])
    filled = [name for name in table.column_names if table[name].null_count < len(table)]
    text = (
        "".join(listing.lines(table, ",")).rstrip()
        if values["csv"]
        else listing.aligned(table.select([*filled[1:], "runs"]))
    )
    show(table.to_pylist(), values["json"], text)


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
