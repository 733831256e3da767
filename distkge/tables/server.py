"""The parameter server, for relations and for negatives alike. Each rank serves its own rows.

A worker pulls the rows that it lacks into its table's inbox, and pushes their gradients back. The
owner sums them with its own and takes one optimizer step.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from distkge.kernels.reference import SparseGradient
from distkge.parallel.group import Group
from distkge.tables.table import Table


@dataclass(frozen=True)
class Requests:
    """The rows that a worker needs from the others, for a block of steps."""

    counts: np.ndarray  # int64 [steps, workers]
    rows: np.ndarray  # int32: rows of the owners' tables, by step and then by owner


class Server:
    """Collective. Each step calls serve, receive, push, collect and update, in that order.

    With `delay`, rows are served a step early, and gradients are collected a step late.
    """

    def __init__(self, table: Table, kernels: ModuleType, group: Group, delay: bool) -> None:
        self.table, self._kernels, self._group, self._delay = table, kernels, group, int(delay)
        self._owned = table.spec.inbox.start
        self._scratch = torch.empty(len(table.values), dtype=torch.int32, device=group.device)
        self._steps: list[tuple[list[int], list[int], Tensor]] = []  # asked, served, served rows
        self._pulls: deque[tuple[Callable[[], None], Tensor]] = deque()
        self._pushes: deque[tuple[Callable[[], None], Tensor, Tensor]] = deque()

    def open(self, requests: Requests) -> None:
        """Tell the owners what a block of steps will need."""
        if self._group.size == 1:
            return
        asked = requests.counts
        served = self._group.all_to_all(torch.from_numpy(asked.T.copy())).numpy().T
        arrivals = torch.empty(int(served.sum()), dtype=torch.int32)
        by_owner = torch.from_numpy(_regroup(requests.rows, asked))
        self._group.exchange(by_owner, asked.sum(0).tolist(), arrivals, served.sum(0).tolist())()
        by_step = torch.from_numpy(_regroup(arrivals.numpy(), served.T)).to(self._group.device)
        rows = by_step.split(served.sum(1).tolist())
        self._steps = list(zip(asked.tolist(), served.tolist(), rows, strict=True))
        if self._delay:
            self.serve(-1)

    def serve(self, step: int) -> None:
        """Start to send the rows that others need in this step, and to receive those we need."""
        if step + self._delay < len(self._steps):
            asked, served, rows = self._steps[step + self._delay]
            inbox = self._inbox(sum(asked))
            landing = torch.empty_like(inbox) if self._delay else inbox
            sent = self.table.values.index_select(0, rows)
            self._pulls.append((self._group.exchange(sent, served, landing, asked), landing))

    def receive(self) -> None:
        """Wait until the inbox has this step's rows."""
        if self._pulls:
            wait, landing = self._pulls.popleft()
            wait()
            if self._delay:
                self._inbox(len(landing)).copy_(landing)

    def push(self, step: int, parts: SparseGradient) -> None:
        """Start returning the gradients of the inbox's rows, each summed over its uses."""
        if self._group.size > 1:
            asked, served, served_rows = self._steps[step]
            sums = self.table.values.new_zeros(sum(asked), self.table.width)
            in_inbox = [(rows - self._owned, gradients) for rows, gradients in parts]
            # SGD at a rate of -1 adds up the gradients of each row.
            self._update("sgd", sums, sums.new_empty(len(sums), 0), in_inbox, -1.0)
            returned = sums.new_empty(sum(served), self.table.width)
            wait = self._group.exchange(sums, asked, returned, served)
            self._pushes.append((wait, served_rows, returned))

    def collect(self, parts: SparseGradient, last: bool) -> SparseGradient:
        """Our own gradients and those returned. A block's last step leaves none under way."""
        parts = list(parts)
        while len(self._pushes) > (0 if last else self._delay):
            wait, served_rows, returned = self._pushes.popleft()
            wait()
            parts.append((served_rows, returned))
        return parts

    def update(self, parts: SparseGradient, lr: float) -> None:
        """One optimizer step on the rows that this worker owns."""
        values = self.table.values[: self._owned]
        self._update(self.table.spec.optimizer, values, self.table.state, parts, lr)

    def _update(
        self, optimizer: str, values: Tensor, *arguments: Tensor | SparseGradient | float
    ) -> None:
        if len(values):
            self._kernels.update_rows(optimizer, values, *arguments, self._scratch[: len(values)])

    def _inbox(self, count: int) -> Tensor:
        return self.table.values[self._owned : self._owned + count]


def _regroup(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Runs of values with lengths counts[i, j], from the order (i, j) into the order (j, i)."""
    runs = np.split(values, counts.cumsum()[:-1])
    return np.concatenate([runs[i] for i in np.arange(counts.size).reshape(counts.shape).T.flat])
