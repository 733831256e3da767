"""Heartbeats between the ranks, so that a dead or silent peer is named and nothing hangs."""

import os
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from distkge.support.errors import TrainingError

BEAT = 0.5  # seconds
GRACE = 3.0  # after a broken connection, a peer that is silent this long is the dead one


class Watch:
    """Ends the process when a peer is silent, and explains an exchange that fails.

    One thread talks to the store, and another keeps time: a call to a silent store blocks.
    """

    def __init__(self, store: Any, rank: int, hosts: Sequence[str], timeout: float) -> None:
        self._store, self._rank, self._hosts, self._timeout = store, rank, hosts, timeout
        self._done = threading.Event()
        self._heard = [time.monotonic()] * len(hosts)
        self._verdict = ""  # the first cause of failure that any rank posted
        self._threads = [threading.Thread(target=f, daemon=True) for f in (self._beat, self._guard)]

    def __enter__(self) -> None:
        for thread in self._threads:
            thread.start()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        # gloo and NCCL report a lost peer as a RuntimeError, with an address at best.
        lost = isinstance(error, RuntimeError) and _is_connection(error)
        if lost:
            broke = time.monotonic()
            while not self._verdict and time.monotonic() < broke + GRACE:
                time.sleep(0.05)
            cause = self._verdict or self._silent(GRACE - BEAT, "is gone") or str(error)
            self._post(cause)
        elif error is not None:
            self._post(f"{self._name(self._rank)} failed: {str(error) or type(error).__name__}")
        self._done.set()
        for thread in self._threads:
            thread.join(GRACE)
        if lost:
            raise TrainingError(cause) from error

    def _beat(self) -> None:
        keys = [f"beat/{rank}" for rank in range(len(self._hosts))]
        counts: dict[int, bytes] = {}
        with suppress(RuntimeError):  # the store is gone, which shows as silence
            self._store.add(keys[self._rank], 1)
            while not self._done.wait(BEAT):
                self._store.add(keys[self._rank], 1)
                for rank, count in enumerate(self._store.multi_get(keys)):
                    if counts.get(rank) != count:
                        counts[rank], self._heard[rank] = count, time.monotonic()
                if self._store.check(["verdict"]):
                    self._verdict = self._store.get("verdict").decode()

    def _guard(self) -> None:
        silence, last = 0.0, time.monotonic()
        while not self._done.wait(BEAT):
            now = time.monotonic()
            # Counted in beats, so that a job that was suspended as a whole can go on.
            silence = min(silence + min(now - last, 2 * BEAT), now - min(self._heard))
            last = now
            if silence > self._timeout:
                fault = f"has been silent for {self._timeout:g} s"
                cause = self._verdict or self._silent(self._timeout - 2 * BEAT, fault)
                print(f"error: {cause}", file=sys.stderr, flush=True)
                self._post(cause)
                os._exit(1)  # the main thread is blocked in a collective

    def _silent(self, seconds: float, fault: str) -> str:
        now = time.monotonic()
        silent = [rank for rank, heard in enumerate(self._heard) if now - heard > seconds]
        if self._rank in silent:
            return f"the job's store, kept beside {self._name(0)}, {fault}"
        return "; ".join(f"{self._name(rank)} {fault}" for rank in silent)

    def _post(self, cause: str) -> None:
        def post() -> None:
            with suppress(RuntimeError):
                self._store.compare_set("verdict", "", cause)

        thread = threading.Thread(target=post, daemon=True)
        thread.start()
        thread.join(1)

    def _name(self, rank: int) -> str:
        return f"rank {rank} on {self._hosts[rank]}"


def _is_connection(error: RuntimeError) -> bool:
    return any(word in str(error).lower() for word in ("gloo", "nccl", "connection"))
