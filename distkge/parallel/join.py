"""Joins the job that torchrun or `--workers` started, and picks this rank's device and threads."""

import json
import os
import socket
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from distkge.options import JobOptions
from distkge.parallel.devices import working_on
from distkge.parallel.group import Group
from distkge.parallel.launch import STORE_FILE, is_launched
from distkge.parallel.shared_memory import SharedMemory, connect
from distkge.parallel.transport import Backend
from distkge.parallel.watch import Watch
from distkge.support.errors import UserError
from distkge.support.machine import cores

MOST_THREADS = 16  # by default: a step has too little work for more
CHANNELS = 3  # between CPU nodes: one for each message that a delayed step has under way
STEP_TIMEOUT = timedelta(minutes=30)  # for a peer that is alive but stuck
START_TIMEOUT = timedelta(minutes=10)


@contextmanager
def join(job: JobOptions) -> Iterator[Group]:
    """The job's group; outside a job, a group of one."""
    if not is_launched():
        with alone(job, _threads(job, 1)) as group:
            yield group
        return
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = _fresh_store(rank, size)
    hosts = _from_all(store, "host", socket.gethostname(), rank, size)
    # A launcher numbers a node's ranks in a row. It knows better than host names, which may repeat.
    first = rank - int(os.environ.get("LOCAL_RANK", rank - hosts.index(hosts[rank])))
    nodes = tuple(_from_all(store, "node", first, rank, size))
    with (
        working_on(job, _threads(job, nodes.count(first)), nodes[:rank].count(first)) as device,
        _connect(store, Group(device, rank, nodes), hosts, job) as group,
    ):
        yield group


def _from_all(store: Any, key: str, mine: Any, rank: int, size: int) -> list[Any]:
    """Every rank's JSON value, before there is a group to gather it."""
    store.set(f"{key}/{rank}", json.dumps(mine))
    return [json.loads(store.get(f"{key}/{peer}")) for peer in range(size)]


@contextmanager
def alone(job: JobOptions, threads: int | None = None) -> Iterator[Group]:
    """A group of one, even in a job. Unless `threads` is given, torch keeps the caller's."""
    with working_on(job, threads, int(os.environ.get("LOCAL_RANK", 0))) as device:
        yield Group(device)


def _threads(job: JobOptions, local_size: int) -> int:
    """A share of the cores, and no more than the user has given torch."""
    most = min(torch.get_num_threads(), MOST_THREADS)
    if "TORCHELASTIC_RUN_ID" in os.environ and local_size > 1:
        # torchrun sets OMP_NUM_THREADS to 1, which would leave cores idle, unless the user has.
        with suppress(psutil.Error):
            if "OMP_NUM_THREADS" not in psutil.Process(os.getppid()).environ():
                most = MOST_THREADS
    return job.threads or max(1, min(most, cores() // local_size))


@contextmanager
def _connect(store: Any, group: Group, hosts: list[str], job: JobOptions) -> Iterator[Group]:
    """Give the group its transports, and watch the other ranks until the exit."""
    device, rank, size = group.device, group.rank, group.size
    card = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    cards = _from_all(store, "card", card, rank, size)
    if any(cards) and not all(cards):
        raise UserError(f"rank {cards.index(None)} has no usable GPU; see distkge doctor")
    ours = not dist.is_initialized()  # a user's script may have a process group already
    with ExitStack() as last, Watch(store.clone(), rank, hosts, job.peer_timeout):
        if ours:
            dist.init_process_group("gloo", None, STEP_TIMEOUT, size, rank, store)
        if card and len(set(cards)) == size:  # NCCL refuses a shared GPU
            group.nccl = Backend(dist.new_group(backend="nccl", timeout=STEP_TIMEOUT))
        channels = 1 if group.nccl or group.is_one_node else CHANNELS
        groups = [dist.new_group(backend="gloo", timeout=STEP_TIMEOUT) for _ in range(channels)]
        group.host = group.gloo = Backend(*groups)
        group.patient = dist.new_group(backend="gloo", timeout=timedelta(days=20))
        last.callback(group.close)
        with _shared_memory(group):
            yield group
            group.gather(None)  # no rank leaves while another still needs it
    if ours or group.nccl:  # not after an error, when NCCL could wait for its peers
        dist.destroy_process_group(group.nccl.group if group.nccl and not ours else None)


@contextmanager
def _shared_memory(group: Group) -> Iterator[None]:
    # Only a launcher knows that ranks with one host name also share their files.
    if len(set(group.nodes)) == group.size or not all(group.gather("LOCAL_RANK" in os.environ)):
        yield
        return
    parent = "/tmp" if len(tempfile.gettempdir()) > 60 else None  # a socket's path must be short
    with tempfile.TemporaryDirectory(prefix="distkge-", dir=parent) as mine:
        folder, timeout = group.gather(mine)[group.node.start], STEP_TIMEOUT.seconds
        links = connect(folder, group.rank, group.node, timeout, lambda: group.gather(None))
        group.gather(None)
    network = None if group.is_one_node else group.gloo
    spin = group.local_size * torch.get_num_threads() <= cores()
    group.host = shared = SharedMemory(group.rank, links, network, spin)
    with closing(shared):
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
        for name in "MASTER_ADDR", "MASTER_PORT":
            if not os.environ.get(name):
                raise UserError(
                    f"RANK and WORLD_SIZE are set, but {name} is not; start the job with torchrun,"
                    " or unset them to work alone"
                )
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
