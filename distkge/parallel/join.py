"""Joins the job that torchrun or `--workers` started, and picks this rank's device and threads."""

import json
import os
import socket
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from distkge.errors import UserError
from distkge.machine import cores
from distkge.options import JobOptions
from distkge.parallel.devices import pick_device
from distkge.parallel.group import Group
from distkge.parallel.launch import STORE_FILE, is_launched
from distkge.parallel.sockets import Sockets, connect
from distkge.parallel.watch import Watch

MOST_THREADS = 16  # by default: a step has too little work for more
STEP_TIMEOUT = timedelta(minutes=30)  # for a peer that is alive but stuck
START_TIMEOUT = timedelta(minutes=10)


@contextmanager
def join(job: JobOptions) -> Iterator[Group]:
    """The job's group; outside a job, a group of one."""
    size = int(os.environ["WORLD_SIZE"]) if is_launched() else 1
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = pick_device(job.device, job.plain)
    threads = torch.get_num_threads()
    # The user's OMP_NUM_THREADS counts, but torchrun's default of 1 would leave cores idle.
    most = MOST_THREADS if "TORCHELASTIC_RUN_ID" in os.environ else min(threads, MOST_THREADS)
    torch.set_num_threads(job.threads or max(1, min(most, cores() // local_size)))
    try:
        if is_launched():
            with _connect(device, int(os.environ["RANK"]), size, local_size, job) as group:
                yield group
        else:
            yield Group(device)
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _connect(
    device: torch.device, rank: int, size: int, local_size: int, job: JobOptions
) -> Iterator[Group]:
    store = _fresh_store(rank, size)
    card = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    store.set(f"peer/{rank}", json.dumps([socket.gethostname(), card]))
    peers = [json.loads(store.get(f"peer/{peer}")) for peer in range(size)]
    hosts, cards = zip(*peers, strict=True)
    if any(cards) and not all(cards):
        raise UserError(
            f"rank {cards.index(None)} has no usable GPU, and others do; see distkge doctor"
        )
    ours = not dist.is_initialized()  # a user's script may have a process group already
    with ExitStack() as last, Watch(store.clone(), rank, hosts, job.peer_timeout):
        if ours:
            dist.init_process_group(
                "gloo", store=store, rank=rank, world_size=size, timeout=STEP_TIMEOUT
            )
        distinct = card is not None and len(set(cards)) == size  # NCCL refuses a shared GPU
        nccl = dist.new_group(backend="nccl", timeout=STEP_TIMEOUT) if distinct else None
        group = Group(
            device,
            rank,
            size,
            local_size,
            gloo=dist.new_group(backend="gloo", timeout=STEP_TIMEOUT),
            nccl=nccl,
            patient=dist.new_group(backend="gloo", timeout=timedelta(days=20)),
        )
        last.callback(group.close)
        with _sockets(group):
            yield group
            group.gather(None)  # no rank leaves while another still needs it
    if ours or nccl:  # not after an error, when NCCL could wait for its peers
        dist.destroy_process_group(None if ours else nccl)


@contextmanager
def _sockets(group: Group) -> Iterator[None]:
    if set(group.gather(group.local_size)) != {group.size}:
        yield
        return
    parent = "/tmp" if len(tempfile.gettempdir()) > 60 else None  # a socket's path must be short
    with tempfile.TemporaryDirectory(prefix="distkge-", dir=parent) as mine:
        links = connect(group.gather(mine)[0], group.rank, group.size, lambda: group.gather(None))
        group.gather(None)
    spin = group.size * torch.get_num_threads() <= cores()
    group.sockets = Sockets(group.rank, links, spin, STEP_TIMEOUT.total_seconds())
    with closing(group.sockets):
        yield


def _fresh_store(rank: int, size: int) -> Any:
    """A part of the job's store that no earlier attempt has written to.

    torchrun keeps its keys across restarts, and its restart count differs between nodes. So each
    rank posts a new name, and accepts only a prefix that rank 0 has announced along with that name.
    """
    store: Any
    if STORE_FILE in os.environ:
        store = dist.FileStore(os.environ[STORE_FILE], -1)
    else:
        store, _, _ = next(dist.rendezvous("env://", timeout=START_TIMEOUT))
    store.set_timeout(START_TIMEOUT)
    name, names = uuid.uuid4().hex, [f"distkge/name/{peer}" for peer in range(size)]
    store.set(names[rank], name)
    deadline = time.monotonic() + START_TIMEOUT.total_seconds()
    while time.monotonic() < deadline:
        if rank == 0:
            store.set("distkge/names", b" ".join(store.get(key) for key in names))
        announced = store.get("distkge/names").decode().split()
        if name in announced:
            fresh = dist.PrefixStore(f"distkge/{announced[0]}", store)
            fresh.set(f"joined/{rank}", "")
            if rank or fresh.check([f"joined/{peer}" for peer in range(size)]):
                return fresh
        time.sleep(0.01)
    raise TimeoutError(f"not all {size} ranks joined within {START_TIMEOUT}")
