"""Everything that awaits a GPU, the most important first, in parts of under ten minutes.

python -m benchmarks.card --out FOLDER [--data FOLDER] [PART...]

Each part's output goes to FOLDER/PART.log, and FOLDER/tables.md collects the tables for
docs/benchmarks.md. A part that has passed is not run again, so the same command goes on.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import gpu_targets
from benchmarks.common import DISTKGE, graph
from distkge.recipes import recipes

LIMIT_SECONDS = 570
Parts = dict[str, list[str]]


def all_parts(data: str | None, scratch: Path) -> Parts:
    python, freebase = [sys.executable, "-m"], graph(data, "fb15k-237")
    tests = [*python, "pytest", "-q", "-m", "gpu"]
    accuracy = [*python, "benchmarks.accuracy", *["--data", data or ""] * bool(data)]
    torchrun = [*python, "torch.distributed.run", "--standalone", "--nproc-per-node", "gpu"]
    speed = [*python, "benchmarks.gpu_targets", freebase, "--scratch", str(scratch)]
    return {
        "doctor": [*DISTKGE, "doctor", "--device", "cuda"],
        "main": [*torchrun, "-m", "distkge", "train", freebase, "--out", str(scratch / "main")],
        "kernel-tests": [*tests, "tests/kernels"],
        "step-tests": [*tests, "--ignore", "tests/kernels", "-k", "graphed"],
        "job-tests": [*tests, "--ignore", "tests/kernels", "-k", "not graphed"],
        **{f"speed-{name}": [*speed, name] for name in gpu_targets.PARTS},
        "defaults": [*accuracy, "defaults"],
        **{
            name: [*accuracy, "recipes", "--only", name]
            for name in recipes()
            if "countries" not in name
        },
    }


def run_parts(parts: Parts, out: Path, limit: float = LIMIT_SECONDS) -> bool:
    """Whether all passed. One that fails or runs out of time does not stop the rest."""
    out.mkdir(parents=True, exist_ok=True)
    for name, command in parts.items():
        if not (passed := out / f"{name}.passed").exists():
            started = time.monotonic()
            with (out / f"{name}.log").open("w") as log:
                verdict = _run(command, log, limit)
            print(f"{name}: {verdict} after {time.monotonic() - started:.0f} s", flush=True)
            if verdict == "passed":
                passed.touch()
            (out / "tables.md").write_text(_tables(out))
    return all((out / f"{name}.passed").exists() for name in parts)


def _run(command: list[str], log: object, limit: float) -> str:
    job = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
    try:
        return "failed" if job.wait(limit) else "passed"
    except psutil.TimeoutExpired:
        for process in [*job.children(recursive=True), job]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        job.wait()
        return "out of time"


def _tables(out: Path) -> str:
    """The rows of all logs, each under its header."""
    tables: dict[str, list[str]] = {}
    for log in sorted(out.glob("*.log"), key=lambda file: file.stat().st_mtime_ns):
        lines = [line for line in log.read_text().splitlines() if line.startswith("|")]
        if lines:
            tables.setdefault("\n".join(lines[:2]), []).extend(lines[2:])
    return "\n".join("\n".join([header, *rows, ""]) for header, rows in tables.items())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="(default: all)")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--data", metavar="FOLDER", help="with a folder of splits for each graph")
    parser.add_argument("--scratch", type=Path, default=Path(tempfile.gettempdir(), "distkge-card"))
    given = parser.parse_args()
    known = all_parts(given.data, given.scratch)
    if unknown := set(given.parts) - set(known):
        parser.error(f"no part {min(unknown)}; the parts are {', '.join(known)}")
    sys.exit(not run_parts({name: known[name] for name in given.parts or known}, given.out))
