"""A transport over Unix sockets, for ranks that are all on one machine.

gloo hands each message to threads of its own. With every core busy training, they wait about a
millisecond to be scheduled, which is longer than the message takes. Here the caller does the work.
"""

import os
import select
import socket
import time
from collections import deque
from collections.abc import Callable
from itertools import accumulate, pairwise

from torch import Tensor

SPIN_SECONDS = 0.002  # of polling before sleeping, when each rank has a core
BUFFER_BYTES = 1 << 22


class Sockets:
    def __init__(
        self, rank: int, links: dict[int, socket.socket], spin: bool, timeout: float
    ) -> None:
        self._rank, self._links, self._timeout = rank, links, timeout
        self._spin = SPIN_SECONDS if spin else 0.0
        self._calls = 0
        # For each peer and direction, in order: [call, the bytes still to move].
        self._queues: dict[tuple[int, int], deque[list]] = {
            (peer, event): deque() for peer in links for event in (select.POLLOUT, select.POLLIN)
        }
        for link in links.values():
            link.setblocking(False)
            link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, BUFFER_BYTES)

    def exchange(
        self, sent: Tensor, sent_rows: list[int], received: Tensor, received_rows: list[int]
    ) -> Callable[[], None]:
        self._calls += 1
        call = self._calls
        pieces = zip(_pieces(sent, sent_rows), _pieces(received, received_rows), strict=True)
        for peer, (outgoing, incoming) in enumerate(pieces):
            if peer == self._rank:
                incoming[:] = outgoing
                continue
            for event, piece in (select.POLLOUT, outgoing), (select.POLLIN, incoming):
                if piece:
                    self._queues[peer, event].append([call, piece])
            self._move(peer, select.POLLOUT)
        return lambda: self._finish(call)

    def close(self) -> None:
        for link in self._links.values():
            link.close()

    def _finish(self, call: int) -> None:
        started = time.perf_counter()
        while any(queue and queue[0][0] <= call for queue in self._queues.values()):
            # Later calls move too: a peer may be waiting for room in a socket.
            wanted: dict[int, int] = {}
            for (peer, event), queue in self._queues.items():
                if queue and not self._move(peer, event):
                    wanted[peer] = wanted.get(peer, 0) | event
            waiting = any(queue and queue[0][0] <= call for queue in self._queues.values())
            if time.perf_counter() - started < self._spin:
                os.sched_yield()
            elif waiting:
                poll = select.poll()
                for peer, events in wanted.items():
                    poll.register(self._links[peer], events)
                if not poll.poll(1000 * self._timeout):
                    raise RuntimeError(f"the connection to rank {min(wanted)} timed out")

    def _move(self, peer: int, event: int) -> bool:
        """Send or receive what the socket allows. Returns whether that was everything."""
        link, queue = self._links[peer], self._queues[peer, event]
        while queue:
            left = queue[0][1]
            try:
                moved = link.send(left) if event == select.POLLOUT else link.recv_into(left)
            except BlockingIOError:
                return False
            except ConnectionError:
                moved = 0
            if not moved:
                raise RuntimeError(f"the connection to rank {peer} was closed")
            queue[0][1] = left[moved:]
            if moved == len(left):
                queue.popleft()
        return True


def _pieces(values: Tensor, rows: list[int]) -> list[memoryview]:
    whole = values.detach().view(-1).numpy().view("u1").data
    size = len(whole) // max(1, len(values))
    return [whole[size * a : size * b] for a, b in pairwise(accumulate(rows, initial=0))]


def connect(
    folder: str, rank: int, size: int, barrier: Callable[[], object]
) -> dict[int, socket.socket]:
    """Collective: a socket to every other rank, made in a folder that they all see."""
    links = {}
    with socket.socket(socket.AF_UNIX) as door:
        door.bind(f"{folder}/{rank}")
        door.listen(size)
        barrier()
        for peer in range(rank):
            links[peer] = socket.socket(socket.AF_UNIX)
            links[peer].connect(f"{folder}/{peer}")
            links[peer].sendall(rank.to_bytes(4))
        for _ in range(rank + 1, size):
            link, _ = door.accept()
            links[int.from_bytes(link.recv(4, socket.MSG_WAITALL))] = link
    return links
