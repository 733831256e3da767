"""The `bench` command."""

import tempfile
from typing import Any

from distkge import api
from distkge.cli.flags import add_json, add_options, command, lines, show
from distkge.cli.train import add_training, training_options
from distkge.data.sizes import PRESETS, GraphSize
from distkge.importing.options import ImportOptions
from distkge.support.errors import UserError

MOST_NODES = 1024


def add_commands(commands: Any) -> None:
    parser = command(commands, "bench", bench)
    parser.add_argument("data", metavar="DATA", nargs="?", help="(default: a generated graph)")
    parser.add_argument("--preset", choices=list(PRESETS), help="its size (default: fb15k-237)")
    for name in GraphSize._fields:
        parser.add_argument(f"--{name}", type=int, metavar="N", help=f"{name} to generate")
    parser.add_argument("--out", metavar="DATASET", help="keep the graph here; nodes must share it")
    nodes = "with --link, predict an epoch on so many nodes like this one (default: 2 4 8)"
    parser.add_argument("--nodes", type=int, nargs="+", metavar="N", help=nodes)
    add_json(parser)
    add_training(parser)
    add_options(parser, "import options, for raw input", ImportOptions, without=["memory"])


def bench(values: dict[str, Any]) -> None:
    """Time whole epochs, on a generated graph or on yours, and save no model."""
    data, out, as_json = values.pop("data", None), values.pop("out", None), values.pop("json")
    sizes = {name: values.pop(name) for name in GraphSize._fields if name in values}
    if data and (sizes or "preset" in values):
        raise UserError("give DATA or a shape to generate, not both")
    if "nodes" in values and (
        "link" not in values or not 2 <= min(values["nodes"]) <= max(values["nodes"]) <= MOST_NODES
    ):
        raise UserError(f"--nodes takes numbers from 2 to {MOST_NODES}, and needs --link")
    nodes = values.pop("nodes", (2, 4, 8))
    shape = PRESETS[values.pop("preset", "fb15k-237")]._replace(**sizes)
    values = training_options(values)
    with tempfile.TemporaryDirectory(prefix="distkge-") as folder:
        result = api.bench(data or shape, out or folder, values, nodes)
    gigabytes = {key: value / 1e9 for key, value in result.items() if "bytes" in key}
    graph = result["graph"]
    facts = {
        "graph": "{entities:,} entities, {relations:,} relations, {train:,} train".format(**graph),
        "job": f"{result['workers']} x {result['device']}, {result['threads']} threads each",
        "edges a second": f"{result['edges_per_second']:,.0f}",
        "seconds an epoch": result["seconds_per_epoch"],
        "seconds to start": result["start_seconds"],
        "padding": f"{result['padding']:.1%}",
        "peak host memory, GB": gigabytes["peak_host_bytes"],
        "peak GPU memory, GB": gigabytes["peak_device_bytes"] or None,
        "sent an epoch, GB": gigabytes["bytes_sent_per_epoch"],
        "of which between nodes": gigabytes["bytes_between_nodes_per_epoch"] or None,
        "seconds in": result["seconds"],
    }
    from distkge.training.forecast import describe

    outlook = (describe(found, values["link"]) for found in result["forecasts"])
    show(result, as_json, "\n".join([lines(facts), *outlook]))
