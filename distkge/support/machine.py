"""The cores and memory that this process may really use, control groups included."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

PROC, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By version of control groups: the files of a limit and of the use, and the prefix in memory.stat.
MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    shares = [allowed or 1]
    for folder in _control_groups():
        older = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        quota, period = _words(folder / "cpu.max") or older or ("max", "")
        if quota.isdigit():
            shares.append(math.ceil(int(quota) / int(period)))
    return min(shares)


def free_memory() -> int:
    """Bytes of host memory, for all the ranks on this machine together."""
    room = [psutil.virtual_memory().available]
    for folder in _control_groups():
        for limit_file, use_file, prefix in MEMORY_FILES:
            if (limit := "".join(_words(folder / limit_file))).isdigit():
                words = _words(folder / "memory.stat")
                facts = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                cache = sum(facts.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
                used = sum(map(int, _words(folder / use_file))) - cache  # the cache makes way
                room.append(max(0, int(limit) - used))
    return min(room)


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    # getrusage would count the process that started this one.
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def _control_groups() -> Iterator[Path]:
    """The folder of each control group that we are in, and of those above it."""
    for line in _words(PROC):
        if line.count(":") >= 2:
            _, controller, path = line.split(":", 2)
            for folder in (Path(path), *Path(path).parents):
                yield CGROUPS / controller / str(folder).lstrip("/")


def _words(file: Path) -> list[str]:
    """Nothing, if there is no such file."""
    with suppress(OSError):
        return file.read_text().split()
    return []
