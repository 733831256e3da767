"""What the benchmark scripts share."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

DISTKGE = [sys.executable, "-m", "distkge"]
IMAGES = Path(__file__).parents[1] / "docs/images"


def flags(options: dict[str, Any]) -> list[str]:
    words = []
    for name, value in options.items():
        flag = ("--no-" if value is False else "--") + name.replace("_", "-")
        words += [flag] if isinstance(value, bool) else [flag, str(value)]
    return words


def run(*command: Any, **settings: Any) -> tuple[str, float]:
    """The stdout of a command, and its seconds."""
    started = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **settings)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return done.stdout, time.perf_counter() - started


def in_tree(tree: Path) -> dict[str, Any]:
    """The settings for `run` that make it import the distkge of another checkout."""
    return {"cwd": tree, "env": {**os.environ, "PYTHONPATH": str(tree.resolve())}}


def run_json(*command: Any, **settings: Any) -> Any:
    return json.loads(run(*command, **settings)[0].splitlines()[-1])


def train_and_test(data: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The scores of `eval`, with the epochs and the seconds of the whole `train` command."""
    import distkge

    with tempfile.TemporaryDirectory() as folder:
        _, seconds = run(*DISTKGE, "train", data, "--out", folder, *flags(options))
        trained = distkge.load(folder)
        return {**trained.evaluate(), "seconds": seconds, "epochs": len(trained.metrics())}


def graph(folder: str | None, name: str) -> str:
    """A benchmark graph: in the folder if one is given, or else by its name."""
    return str(Path(folder, name)) if folder else name


def spread(values: Sequence[float], form: str = ".2f") -> str:
    """The median, and the range."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a Markdown table, a row at a time."""
    print(f"\n| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def axes(width: float, height: float, columns: int = 1) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure((width, height), layout="constrained")
    panels = figure.subplots(1, columns, squeeze=False)[0]
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels
