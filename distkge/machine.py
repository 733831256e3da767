"""The cores and memory that this process may really use, control groups included."""

import math
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [text.split() for text in _limits("cpu.max")]
    shares = [math.ceil(int(quota) / int(period)) for quota, period in quotas if quota != "max"]
    return min([allowed or 1, *shares])


def free_memory() -> int:
    """Bytes of host memory, for all the ranks on this machine together."""
    limits = [*_limits("memory.max"), *_limits("memory.limit_in_bytes")]
    return min([psutil.virtual_memory().available, *(int(x) for x in limits if x != "max")])


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, getrusage would count the process that started this one.
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def _limits(name: str) -> Iterator[str]:
    """A limit of each control group that we are in, and of those above it."""
    with suppress(FileNotFoundError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            for folder in (Path(path), *Path(path).parents):
                with suppress(OSError):
                    yield Path(f"/sys/fs/cgroup/{controller}{folder}/{name}").read_text().strip()
