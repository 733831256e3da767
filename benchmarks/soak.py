"""Kills a worker, or the whole job, at random moments, and restarts it with 1, 2 or 3 workers.

python -m benchmarks.soak DATA [--kills 20] [options of train]
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import distkge


def checkpoint(run: Path) -> dict:
    file = run / "checkpoint.json"
    return json.loads(file.read_text()) if file.exists() else {"latest": None, "best": None}


def is_saving(run: Path) -> bool:
    """Whether there is a snapshot that the manifest does not name."""
    saved = checkpoint(run)
    folders = {snapshot["folder"] for snapshot in saved.values() if isinstance(snapshot, dict)}
    return any(f"snapshots/{path.name}" not in folders for path in run.glob("snapshots/*"))


def attempt(command: list[str], run: Path, epoch: int | None, chance: random.Random) -> str:
    """Train, and be killed some time after a checkpoint in `epoch`; with None, run to the end."""
    before = checkpoint(run)["latest"]
    with tempfile.TemporaryFile("w+") as log:
        job = subprocess.Popen(command, stderr=log)
        what = "finished"
        while epoch is not None and job.poll() is None:
            latest = checkpoint(run)["latest"]
            if latest and latest != before and latest["epoch"] >= epoch:
                what = kill(job, run, chance)
            time.sleep(0.005)
        status = job.wait()
        log.seek(0)
        said = log.read()
    assert (status == 0) == (what == "finished"), said
    if before and not before["progress"]["finished"]:
        assert re.search(rf"resuming in epoch {before['epoch'] + 1}\b", said), said
    return what


def kill(job: subprocess.Popen, run: Path, chance: random.Random) -> str:
    parent = psutil.Process(job.pid)
    everyone = [parent, *parent.children()]
    whole = chance.random() < 0.5 or len(everyone) == 1
    time.sleep(chance.uniform(0, 0.3))
    deadline = time.monotonic() + 2 * (chance.random() < 0.5)
    while time.monotonic() < deadline and not is_saving(run):
        pass
    for process in everyone if whole else [chance.choice(everyone[1:])]:
        process.kill()
    job.wait(60)
    return f"killed {'the job' if whole else 'a worker'}{' during a save' * is_saving(run)}"


def soak(data: str, options: list[str], kills: int, epochs: int, seed: int = 0) -> list[float]:
    """The test MRR of an undisturbed run, and of the one that was killed."""
    chance = random.Random(seed)
    with tempfile.TemporaryDirectory() as folder:
        calm, troubled = Path(folder, "calm"), Path(folder, "troubled")
        train = [sys.executable, "-m", "distkge", "train", data, "--epochs", str(epochs), *options]
        attempt([*train, "--out", str(calm)], calm, None, chance)
        moments = sorted(chance.randrange(epochs * 3 // 4) for _ in range(kills))
        for epoch in [*moments, None]:
            workers = str(chance.randint(1, 3))
            job = ["--out", str(troubled), "--workers", workers, "--checkpoint-seconds", "0"]
            what = attempt([*train, *job], troubled, epoch, chance)
            assert (what == "finished") == (epoch is None), "the run was too short for its kills"
            print(f"{workers} workers, epoch {checkpoint(troubled)['latest']['epoch']}: {what}")
        runs = distkge.load(calm), distkge.load(troubled)
        assert [line["epoch"] for line in runs[1].metrics()] == list(range(1, epochs + 1))
        return [run.evaluate()["mrr"] for run in runs]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--epochs", type=int, default=24)
    given, rest = parser.parse_known_args()
    calm, troubled = soak(given.data, ["--patience", "0", *rest], given.kills, given.epochs)
    print(f"test MRR: {calm:.4f} undisturbed, {troubled:.4f} after {given.kills} kills")
    sys.exit(abs(calm - troubled) > 0.01)
