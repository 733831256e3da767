"""A job saves every half second, while readers predict, evaluate and export, and are killed.

python -m benchmarks.readers DATA [--calls 200]

A predicted answer must equal what a single snapshot gives, and the export must be whole.
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import numpy as np

import distkge
from benchmarks.common import DISTKGE, flags
from distkge.inference.names import Names
from distkge.store.run import pinned

JOB = {"dim": 16, "epochs": 10**6, "eval_every": 0, "checkpoint_seconds": 0.5, "threads": 1}


def read(folder: Path, seed: int) -> None:
    """Make calls until killed, and log each."""
    chance, run = random.Random(seed), distkge.load(folder / "run", device="cpu", quiet=True)
    names = Names(run.dataset)
    (head,), relation = names.entities(np.array([0])), names.relations[0]
    calls = {
        "predict": lambda: run.predict(head=head, relation=relation, top=3, include_known=True),
        "evaluate": lambda: run.evaluate(limit=100)["mrr"],
        "export": lambda: run.export(folder / "export", chance.choice(["parquet", "npy"]))["epoch"],
    }
    log = os.open(folder / "calls", os.O_WRONLY | os.O_APPEND)
    while True:
        name = chance.choice(list(calls))
        try:
            line = name, calls[name]()
        except Exception:
            line = "error", traceback.format_exc()
        os.write(log, json.dumps(line).encode() + b"\n")


def best_scores(folder: Path) -> tuple[str, np.ndarray]:
    """Of the present snapshot: the top scores of the readers' query, by ComplEx's formula."""
    with pinned(folder / "run") as run:
        tables = (run.rows(name) for name in ("entities", "relations"))
        entities, relations = (rows.read(range(rows.count)).double().numpy() for rows in tables)
    entities, relations = (x[:, :8] + 1j * x[:, 8:] for x in (entities, relations))
    return run.snapshot["folder"], np.sort((entities.conj() @ (entities[0] * relations[0])).real)[
        :-4:-1
    ]


def is_whole(export: Path) -> bool:
    """Whether the folder holds just what its manifest lists. It is judged while it is still."""
    before = export.stat().st_ino
    try:
        listed = json.loads((export / "model.json").read_text())["files"]
        files = [x for x in export.glob("[!.]*") if x.is_file()] + [*export.glob("entities/*")]
        found = {
            str(x.relative_to(export)): hashlib.sha256(x.read_bytes()).hexdigest() for x in files
        }
        right = found.pop("model.json") and found == {k: v["sha256"] for k, v in listed.items()}
    except (OSError, KeyError):
        right = False
    return bool(right) or (export.stat().st_ino != before and is_whole(export))


def soak(data: str, wanted: int, folder: Path) -> Counter:
    chance, counts, models = random.Random(0), Counter(), {}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["distkge.run", "distkge.outputs.export", "distkge.kernels.cpu"])
    (folder / "calls").touch()
    job = subprocess.Popen(
        [*DISTKGE, "train", data, "--out", folder / "run", "--quiet", *flags(JOB)]
    )
    readers = []
    try:
        while not (folder / "run/checkpoint.json").exists():
            assert job.poll() is None
            time.sleep(0.05)
        distkge.load(folder / "run").export(folder / "export")
        due = time.monotonic() + 1
        while (folder / "calls").read_text().count("\n") < wanted or counts["kills"] < wanted // 20:
            assert job.poll() is None
            models.update([best_scores(folder)])
            while len(readers) < 2:
                readers.append(context.Process(target=read, args=(folder, chance.random())))
                readers[-1].start()
            # The first readers live until their kernels are compiled.
            if time.monotonic() > due and '"evaluate"' in (folder / "calls").read_text():
                (victim := readers.pop(0)).kill()
                victim.join()
                counts["kills"] += 1
                due = time.monotonic() + chance.uniform(0.5, 2)
            counts["broken exports"] += not is_whole(folder / "export")
            time.sleep(0.03)
    finally:
        for process in [*readers, job]:
            process.kill()
        job.wait()
    models.update([best_scores(folder)])
    for name, result in map(json.loads, (folder / "calls").read_text().splitlines()):
        counts["calls"] += 1
        if name == "error":
            counts["errors"] += 1
            print(result, file=sys.stderr)
        elif name == "predict":
            scores = [answer["score"] for answer in result]
            counts["mixed answers"] += not any(
                np.allclose(scores, x, 1e-5) for x in models.values()
            )
    counts["snapshots"] = len(models)
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--calls", type=int, default=200)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        found = soak(given.data, given.calls, Path(scratch))
    faults = "errors", "mixed answers", "broken exports"
    print(", ".join(f"{found[name]} {name}" for name in ("calls", "snapshots", "kills", *faults)))
    sys.exit(any(found[name] for name in faults))
