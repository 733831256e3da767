"""A table and state of 4 GB, trained, ranked, exported and queried in 1.5 GB of memory.

python -m benchmarks.out_of_core [--entities 5000000] [--memory 1.5GB]

The second epoch on disk has its parked file written out and dropped from the page cache every
second, so that its reads come from the disk. This needs Linux.

`--overlap` instead times a sparser graph on one thread, with and without that option of `train`.
`--waiting` instead gives the share of a run in memory that waits for validation and saving.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

import distkge
from benchmarks.common import DISTKGE, flags, run_json, table
from distkge.data.synthetic import generate

WORK = {"dim": 100, "batch_size": 10_000, "negatives": 256, "chunk_size": 1000, "device": "cpu"}


def watched(*command: Any, evict: Path | None = None) -> tuple[float, float, float]:
    """Seconds, peak resident GB, and GB read from the disk."""
    started = time.perf_counter()
    with subprocess.Popen([*DISTKGE, *map(str, command)], stdout=subprocess.DEVNULL) as job:
        while not (ended := os.wait4(job.pid, os.WNOHANG if evict else 0))[0]:
            for link in Path(f"/proc/{job.pid}/fd").iterdir():
                with suppress(OSError):
                    if os.readlink(link).startswith(str(evict)):
                        with link.open("rb") as parked:
                            os.fdatasync(parked)
                            os.posix_fadvise(parked.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            time.sleep(1)
    _, status, used = ended
    assert status == 0, command
    return time.perf_counter() - started, used.ru_maxrss * 1024 / 1e9, used.ru_inblock * 512 / 1e9


def last_epoch(run: Path) -> dict[str, Any]:
    return json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])


def rows(entities: int, memory: str, folder: Path) -> Iterator[list[str]]:
    def row(name: str, measured: tuple[float, ...], speed: str = "") -> list[str]:
        return [name, f"{measured[0]:.1f}", f"{measured[1]:.2f}", f"{measured[2]:.1f}", speed]

    data = generate(folder / "graph", entities, 100, 20 * entities, test=1000).folder
    found = run_json(*DISTKGE, "bench", data, *flags(WORK), "--json")
    whole, run = found["edges_per_second"], folder / "run"
    yield row(
        "An epoch in memory",
        (found["seconds_per_epoch"], found["peak_host_bytes"] / 1e9, 0),
        f"{whole:,.0f}",
    )
    (scratch := folder / "scratch").mkdir()
    job = flags(
        {**WORK, "memory": memory, "scratch": scratch, "eval_every": 0, "checkpoint_seconds": 1e9}
    )
    for epoch, (name, evict) in enumerate([("cached", None), ("evicted", scratch)], 1):
        measured = watched("train", data, "--out", run, *job, "--epochs", epoch, evict=evict)
        speed = last_epoch(run)["edges_per_second"]
        yield row(f"train, parked and {name}", measured, f"{speed:,.0f} ({speed / whole:.0%})")
    yield row("eval, 1,000 triples", watched("eval", run))
    yield row("export", watched("export", run, "--out", folder / "export"))
    yield row("predict", watched("predict", run, "--head", "1", "--relation", "1"))
    tiny = generate(folder / "tiny", 10, 2, 100).folder
    watched("train", tiny, "--out", folder / "tiny-run", "--epochs", 1)
    yield row(
        "predict among 10 entities",
        watched("predict", folder / "tiny-run", "--head", "1", "--relation", "1"),
    )


def waiting_rows(entities: int, edges: int, epochs: int, folder: Path) -> Iterator[list[str]]:
    """With default validation and checkpoints. The last save is the time from the last epoch on."""
    data, ends = generate(folder / "graph", entities, 100, edges, valid=10_000).folder, []
    run = distkge.train(
        str(data),
        folder / "run",
        **WORK,
        epochs=epochs,
        regularization=0.03,
        callbacks=[lambda _: ends.append(time.time())],
    )
    last = (folder / "run/checkpoint.json").stat().st_mtime - ends[-1]
    lines = run.metrics()
    saving, validation = (
        sum(x["phases"].get(k, 0) for x in lines) for k in ("saving", "validation")
    )
    whole = (
        ends[-1] - ends[0] + lines[0]["seconds"] + lines[0]["phases"].get("validation", 0) + last
    )
    parts = whole, validation, saving, last
    yield [*(f"{x:.0f}" for x in parts), f"{sum(parts[1:]) / whole:.1%}"]


def overlap_rows(folder: Path) -> Iterator[list[str]]:
    """Medians of three turns. The other cores do the copies, as a GPU's copy engines would."""
    data, run = generate(folder / "graph", 2_000_000, 100, 8_000_000).folder, folder / "run"
    (scratch := folder / "scratch").mkdir()
    job = {**WORK, "threads": 1, "partitions": 10, "scratch": scratch, "eval_every": 0, "epochs": 1}

    def once(option: str, evict: Path | None) -> list[float]:
        _, peak, _ = watched("train", data, "--out", run, *flags(job), option, evict=evict)
        epoch = last_epoch(run)
        shutil.rmtree(run)
        return [epoch["seconds"], epoch["phases"]["swapping"], peak]

    options = "--no-overlap", "--overlap"
    for name, evict in ("Cached", None), ("Evicted", scratch):
        turns = [[once(option, evict) for option in options] for _ in range(3)]
        for option, (epoch, moving, peak) in zip(options, np.median(turns, 0), strict=True):
            yield [f"{name}, `{option}`", f"{epoch:.1f}", f"{moving:.1f}", f"{peak:.2f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entities", type=int, default=5_000_000)
    parser.add_argument("--memory", default="1.5GB")
    parser.add_argument("--overlap", action="store_true")
    parser.add_argument("--waiting", type=int, nargs=2, metavar=("EDGES", "EPOCHS"))
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        if given.waiting:
            header = "Run, s", "Validating", "Saving", "The last save", "Waiting"
            table(header, waiting_rows(given.entities, *given.waiting, Path(name)))
        elif given.overlap:
            table(
                ["Parked", "Epoch, s", "Waiting for rows, s", "Peak, GB"], overlap_rows(Path(name))
            )
        else:
            header = "Work", "Seconds", "Peak, GB", "Read from disk, GB", "Edges/s"
            table(header, rows(given.entities, given.memory, Path(name)))
