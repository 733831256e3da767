"""Starts the workers of `--workers N`, as fresh processes that only this machine can reach.

They get a function's name and JSON arguments, so a notebook or an unguarded script can start them.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from distkge.support.collector import spare_the_modules
from distkge.support.errors import EXPECTED, Interrupted, TrainingError, decode, encode
from distkge.support.signals import STOPPING, handling

STORE_FILE = "DISTKGE_STORE"
PARTING_SECONDS = 5  # for the others to end by themselves once one has failed


def is_launched() -> bool:
    """Whether this process is one rank of a job."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def launch(
    function: str,
    arguments: dict[str, Any],
    workers: int,
    meanwhile: Callable[[], object] = lambda: None,
) -> Any:
    """Call "module:name" on each worker. Returns rank 0's result, or raises the first error.

    `meanwhile` is called again and again until they end.
    """
    with tempfile.TemporaryDirectory(prefix="distkge-") as name:
        folder = Path(name)
        (folder / "call").write_text(json.dumps([function, arguments], default=os.fspath))
        ranks = [_start(folder, rank, workers) for rank in range(workers)]
        try:
            with handling(lambda number: _forward(number, ranks)):
                _wait(ranks, meanwhile)
            codes = [rank.poll() for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
                rank.communicate()
        outcomes = [folder / str(rank) for rank in range(workers)]
        return _result([json.loads(f.read_text()) if f.exists() else None for f in outcomes], codes)


def _start(folder: Path, rank: int, workers: int) -> subprocess.Popen:
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": workers, "LOCAL_WORLD_SIZE": workers}
    environment = {
        **os.environ,
        **{name: str(value) for name, value in place.items()},
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
        STORE_FILE: str(folder / "store"),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    # In a session of its own, a worker gets Ctrl-C once, from us.
    command = [sys.executable, "-P", "-c", f"import {__name__} as m; m.work()", str(folder)]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, start_new_session=True)


def _forward(number: int, ranks: list[subprocess.Popen]) -> None:
    for rank in ranks:
        rank.send_signal(number)


def _wait(ranks: list[subprocess.Popen], meanwhile: Callable[[], object]) -> None:
    deadline = float("inf")
    while None in (codes := [rank.poll() for rank in ranks]) and time.monotonic() < deadline:
        if any(codes):
            deadline = min(deadline, time.monotonic() + PARTING_SECONDS)
        meanwhile()
        time.sleep(0.02)


def _result(outcomes: list[Any], codes: list[int | None]) -> Any:
    for rank, code in enumerate(codes):
        if code and code < 0:
            if -code in STOPPING:
                raise KeyboardInterrupt
            hint = "; was it out of memory?" * (-code == signal.SIGKILL)
            raise TrainingError(f"rank {rank} was ended by {signal.Signals(-code).name}{hint}")
    reported = dict(filter(None, reversed(outcomes)))  # of each kind, the lowest rank's
    if "Interrupted" in reported:
        raise Interrupted(reported["Interrupted"]) if reported["Interrupted"] else KeyboardInterrupt
    for name in (kind.__name__ for kind in EXPECTED):  # a cause comes before its consequences
        if name in reported:
            raise decode(name, reported[name])
    if any(code != 0 for code in codes):
        raise TrainingError("a worker failed, with the message above")
    return reported["result"]


def work() -> None:
    """The main function of a worker."""

    def leave_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    spare_the_modules()
    threading.Thread(target=leave_with_parent, daemon=True).start()
    folder = Path(sys.argv[1])
    function, arguments = json.loads((folder / "call").read_text())
    module, name = function.split(":")
    try:
        outcome = "result", getattr(import_module(module), name)(**arguments)
    except KeyboardInterrupt as error:
        outcome = "Interrupted", getattr(error, "signal", 0)
    except EXPECTED as error:
        outcome = encode(error)
    (folder / os.environ["RANK"]).write_text(json.dumps(outcome))
    sys.exit(outcome[0] != "result")
