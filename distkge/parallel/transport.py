"""How tensors get from one rank to the others."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch.distributed as dist
from torch import Tensor

Wait = Callable[[], None]


class Transport(Protocol):
    def exchange(
        self, sent: Tensor, sent_rows: list[int], received: Tensor, received_rows: list[int]
    ) -> Wait:
        """Start an all-to-all of contiguous tensors, with a count of rows for each rank.

        Neither tensor may be touched until the result has been called. Several can be under way.
        """


class Backend:
    """A process group of torch.distributed: gloo for host tensors, or NCCL for those on cards."""

    def __init__(self, group: Any, *others: Any) -> None:
        """Exchanges of host tensors take turns among the groups, each with its own connections.

        A rank's word that it is ready to receive then need not queue behind its last message.
        """
        self.group, self.under_way, self.groups = group, 0, deque([group, *others])

    def exchange(
        self, sent: Tensor, sent_rows: list[int], received: Tensor, received_rows: list[int]
    ) -> Wait:
        self.under_way += 1
        works: list[Any]
        if sent.is_cpu:
            works = self._in_pairs(sent.split(sent_rows), received.split(received_rows))
        else:
            rows = received_rows, sent_rows
            works = [dist.all_to_all_single(received, sent, *rows, group=self.group, async_op=True)]

        def wait() -> None:
            for work in works:
                work.wait()
            self.under_way -= 1

        return wait

    def _in_pairs(self, sent: Sequence[Tensor], received: Sequence[Tensor]) -> list[Any]:
        """Receives come first, so that a link carries both directions at once.

        In gloo's all-to-all, a rank's word that it is ready to receive queues behind its own data.
        """
        self.groups.rotate()
        me, group = dist.get_rank(self.group), self.groups[0]
        peers = [(me + turn) % len(sent) for turn in range(1, len(sent))]
        works = [dist.irecv(received[x], x, group) for x in peers[::-1] if received[x].numel()]
        works += [dist.isend(sent[x], x, group) for x in peers if sent[x].numel()]
        received[me].copy_(sent[me])
        return works
