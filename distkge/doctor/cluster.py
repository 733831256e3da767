"""Checks that all ranks make together: the collectives, and the storage that they share."""

import time
import uuid
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from distkge.doctor.compute import Check
from distkge.parallel.group import CPU, Group
from distkge.support.errors import TrainingError
from distkge.support.storage import Location, PathLike

FLOATS = 1 << 22  # that each rank sends, to measure bandwidth
TURNS = 4


def collective_checks(group: Group) -> Iterator[Check]:
    for device in dict.fromkeys([CPU, group.device]):
        yield f"all-reduce of {device.type} tensors", partial(_all_reduce, group, device)
        yield f"all-to-all of {device.type} tensors", partial(_all_to_all, group, device)
    yield "all-gather of messages", partial(_all_gather, group)


def storage(out: PathLike, group: Group) -> str:
    """Every rank reads what rank 0 wrote, and rank 0 what every rank wrote. Nothing is left."""
    name = group.on_rank_zero(lambda: f".doctor-{uuid.uuid4().hex}")
    with group.sharing_errors():
        folder = Location.of(out) / name
    try:
        group.on_rank_zero(lambda: (folder / "0").write(b"0"))
        with group.sharing_errors():
            if not (folder / "0").exists():
                raise TrainingError(f"rank {group.rank} does not see what rank 0 wrote in {out}")
            (folder / str(group.rank)).write(b"1")
        written = group.on_rank_zero(folder.children)
    finally:
        if group.rank == 0:
            folder.remove()
    for rank in range(group.size):
        if str(rank) not in written:
            raise TrainingError(f"rank 0 does not see what rank {rank} wrote in {out}")
    return f"every rank can read and write {out}"


def _all_reduce(group: Group, device: torch.device) -> str:
    values = torch.full((FLOATS,), group.rank + 1, dtype=torch.float32, device=device)
    few, most = group.sum(values[:3]), group.max(group.rank)
    group.sum(values)[0].item()
    started = time.perf_counter()
    for _ in range(TURNS):
        total = group.sum(values)
    expected = group.size * (group.size + 1) // 2
    right = (total == expected).all() and (few == expected).all() and most == group.size - 1
    return _rate(bool(right), values.nbytes, started)


def _all_to_all(group: Group, device: torch.device) -> str:
    """Each pair of ranks exchanges a different number of values."""

    def values(source: int, target: int) -> Tensor:
        size, mark = FLOATS // group.size + 3 * source + target, source * group.size + target
        return torch.full((size,), mark, dtype=torch.float32, device=device)

    going = [values(group.rank, peer) for peer in range(group.size)]
    coming = [values(peer, group.rank) for peer in range(group.size)]
    sent, expected = torch.cat(going), torch.cat(coming)
    received = torch.zeros_like(expected)
    exchange = partial(group.exchange, sent, [*map(len, going)], received, [*map(len, coming)])
    exchange()()
    received[0].item()
    started = time.perf_counter()
    for _ in range(TURNS):
        exchange()()
    return _rate(torch.equal(received, expected), sent.nbytes - going[group.rank].nbytes, started)


def _all_gather(group: Group) -> str:
    started = time.perf_counter()
    if group.gather("x" * group.rank) != ["x" * rank for rank in range(group.size)]:
        raise TrainingError("the messages came back altered")
    return f"{1000 * (time.perf_counter() - started):.1f} ms"


def _rate(right: bool, size: int, started: float) -> str:
    if not right:
        raise TrainingError("the values came back wrong")
    return f"{TURNS * size / (time.perf_counter() - started) / 1e9:.2f} GB/s from each rank"
