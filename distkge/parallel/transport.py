"""How tensors get from one rank to the others."""

from collections.abc import Callable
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

    def __init__(self, group: Any) -> None:
        self.group, self.under_way = group, 0

    def exchange(
        self, sent: Tensor, sent_rows: list[int], received: Tensor, received_rows: list[int]
    ) -> Wait:
        self.under_way += 1
        work: Any = dist.all_to_all_single(
            received, sent, received_rows, sent_rows, group=self.group, async_op=True
        )

        def wait() -> None:
            work.wait()
            self.under_way -= 1

        return wait
