"""A transport through shared memory, between the ranks of one node.

gloo hands each message to threads of its own, which wait for a core while every core trains. Here
a rank leaves what it sends in its outbox, and tells each neighbour where, over a Unix socket. The
socket also orders the two ranks' memory, and shows at once when one of them dies.
"""

import mmap
import os
import socket
import struct
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate

import torch
from torch import Tensor

from distkge.parallel.transport import Transport, Wait

# Exchanges that may be under way. A neighbour that has begun exchange k + DEPTH has ended k, and
# we end k + DEPTH before we begin k + 2 DEPTH. So an outbox with 2 DEPTH slots needs no receipts.
DEPTH = 3
NOTICE = struct.Struct("q")  # where in the sender's outbox a rank's rows start
SPIN_SECONDS = 0.002  # of polling before sleeping, when each rank has a core


class SharedMemory:
    """`links` go to the other ranks of this node, and `network` serves those of other nodes."""

    def __init__(
        self, rank: int, links: dict[int, socket.socket], network: Transport | None, spin: bool
    ) -> None:
        self._rank, self._links, self._network = rank, links, network
        self._node = slice(min([rank, *links]), max([rank, *links]) + 1)
        self._spin = SPIN_SECONDS * spin
        self._files = {rank: _nameless_file()}
        for link in links.values():
            socket.send_fds(link, [b"."], [self._files[rank]])
        self._files |= {peer: socket.recv_fds(link, 1, 1)[1][0] for peer, link in links.items()}
        self._outboxes = dict.fromkeys(self._files, torch.empty(0, dtype=torch.uint8))
        self._slots = [range(0)] * (2 * DEPTH)
        self._begun = 0
        self._open: dict[int, list[Tensor]] = {}  # by exchange: where each rank's bytes land

    def exchange(
        self, sent: Tensor, sent_rows: list[int], received: Tensor, received_rows: list[int]
    ) -> Wait:
        number, self._begun = self._begun, self._begun + 1
        self._finish(number - DEPTH)
        going, coming = _pieces(sent, sent_rows), _pieces(received, received_rows)
        remote = self._send_afar(going, coming) if self._network else lambda: None
        coming[self._rank].copy_(going[self._rank])
        sizes = [len(going[peer]) for peer in self._links]
        starts = accumulate(sizes, initial=self._room(number % len(self._slots), sum(sizes)))
        for (peer, link), start, size in zip(self._links.items(), starts, sizes, strict=False):
            self._outbox(self._rank, start, size).copy_(going[peer])
            with suppress(ConnectionError):  # waiting for that rank will report it
                link.sendall(NOTICE.pack(start))
        self._open[number] = coming

        def wait() -> None:
            self._finish(number)
            remote()

        return wait

    def close(self) -> None:
        self._outboxes.clear()
        for descriptor in self._files.values():
            os.close(descriptor)
        for link in self._links.values():
            link.close()

    def _send_afar(self, going: list[Tensor], coming: list[Tensor]) -> Wait:
        assert self._network
        going, coming = going[:], coming[:]
        going[self._node] = coming[self._node] = [going[0][:0]] * (len(self._links) + 1)
        sizes = [*map(len, coming)]
        landing = torch.empty(sum(sizes), dtype=torch.uint8)
        finish = self._network.exchange(torch.cat(going), [*map(len, going)], landing, sizes)

        def wait() -> None:
            finish()
            for target, piece in zip(coming, landing.split(sizes), strict=True):
                target.copy_(piece)

        return wait

    def _room(self, slot: int, size: int) -> int:
        """A slot's start. One that is too small moves to the outbox's end, with room to grow."""
        if size > len(self._slots[slot]):
            end = max(one.stop for one in self._slots)
            self._slots[slot] = range(end, end + 2 * size)
            os.ftruncate(self._files[self._rank], end + 2 * size)
        return self._slots[slot].start

    def _outbox(self, rank: int, start: int, size: int) -> Tensor:
        if size and start + size > len(self._outboxes[rank]):
            whole = mmap.mmap(self._files[rank], 0)
            self._outboxes[rank] = torch.frombuffer(whole, dtype=torch.uint8)
        return self._outboxes[rank][start : start + size]

    def _finish(self, last: int) -> None:
        """Fetch the neighbours' bytes of the exchanges up to this one."""
        for number in [number for number in self._open if number <= last]:
            coming = self._open.pop(number)
            for peer in self._links:
                coming[peer].copy_(self._outbox(peer, self._notice(peer), len(coming[peer])))

    def _notice(self, peer: int) -> int:
        link, until = self._links[peer], time.perf_counter() + self._spin
        try:
            while time.perf_counter() < until:
                with suppress(BlockingIOError):
                    link.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
                    break
                os.sched_yield()
            return NOTICE.unpack(link.recv(NOTICE.size, socket.MSG_WAITALL))[0]
        except BlockingIOError:
            raise RuntimeError(f"the connection to rank {peer} timed out") from None
        except (ConnectionError, struct.error):
            raise RuntimeError(f"the connection to rank {peer} was closed") from None


def _nameless_file() -> int:
    """Not in /dev/shm, of which a container has 64 MB. Some builds of Python lack memfd."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("distkge")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _pieces(values: Tensor, rows: list[int]) -> list[Tensor]:
    """Each rank's rows, as bytes."""
    whole = values.detach().view(-1) if values.numel() else torch.empty(0)
    size = values.nbytes // max(1, len(values))
    return list(whole.view(torch.uint8).split([size * count for count in rows]))


def connect(
    folder: str, rank: int, node: range, timeout: int, barrier: Callable[[], object]
) -> dict[int, socket.socket]:
    """Collective: a socket to every other rank of the node, made in a folder that they all see."""
    links = {}
    with socket.socket(socket.AF_UNIX) as door:
        door.bind(f"{folder}/{rank}")
        door.listen(len(node))
        barrier()
        for peer in range(node.start, rank):
            links[peer] = socket.socket(socket.AF_UNIX)
            links[peer].connect(f"{folder}/{peer}")
            links[peer].sendall(rank.to_bytes(4))
        for _ in range(rank + 1, node.stop):
            link, _ = door.accept()
            links[int.from_bytes(link.recv(4, socket.MSG_WAITALL))] = link
    for link in links.values():
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", timeout, 0))
    return links
