"""The parameter server, for entities and relations alike. Each rank serves its own rows.

A worker pulls the rows that it lacks into its tables' inboxes, and pushes their gradients back. The
owner sums them with its own and takes one optimizer step. All tables share one message each way.
"""

from collections import deque
from types import ModuleType

import torch
from torch import Tensor

from distkge.kernels.reference import SparseGradient
from distkge.parallel.group import Group
from distkge.parallel.transport import Wait
from distkge.tables.messages import Requests, StepMessages, agree
from distkge.tables.table import Table

Gradients = dict[str, SparseGradient]  # by table


class Server:
    """Collective. Each step calls serve, receive, push, collect and update, in that order.

    Messages hold values of the type `wire`.
    """

    def __init__(
        self,
        tables: dict[str, Table],
        kernels: ModuleType,
        group: Group,
        wire: torch.dtype,
    ) -> None:
        self._tables, self._kernels, self._group = tables, kernels, group
        self._wire, self._delay = wire, 0
        self._marks = {
            name: torch.empty(table.spec.inbox.start, dtype=torch.int32, device=group.device)
            for name, table in tables.items()
        }
        self._steps: list[StepMessages] = []
        self._pulls: deque[tuple[Wait, StepMessages, Tensor]] = deque()
        self._pushes: deque[tuple[Wait, StepMessages, Tensor]] = deque()

    def open(self, requests: dict[str, Requests], delay: bool) -> None:
        """Tell the owners what a block of steps will need.

        With `delay`, its rows are served a step early, and its gradients are collected a step late,
        so that both travel during the compute.
        """
        self._delay = int(delay)
        if self._group.size > 1:
            specs = {name: table.spec for name, table in self._tables.items()}
            self._steps = agree(requests, specs, self._group)
            if self._delay:
                self.serve(-1)

    def serve(self, step: int) -> None:
        """Start to send the rows that others need in this step, and to receive those we need."""
        if step + self._delay < len(self._steps):
            messages = self._steps[step + self._delay]
            sent, landing = self._buffer(messages.served), self._buffer(messages.asked)
            for name, table in self._tables.items():
                at = messages.places[name]
                self._kernels.pack_rows(table.values, sent, at.served_rows, at.served)
            wait = self._group.exchange(sent, messages.served, landing, messages.asked)
            self._pulls.append((wait, messages, landing))

    def receive(self) -> None:
        """Wait until the inboxes have this step's rows."""
        if self._pulls:
            wait, messages, landing = self._pulls.popleft()
            wait()
            for name, table in self._tables.items():
                inbox = table.values[table.spec.inbox.start :]
                self._kernels.unpack_rows(landing, inbox, messages.places[name].asked)

    def push(self, step: int, gradients: Gradients) -> None:
        """Start returning the gradients of the inboxes' rows, each summed over its uses."""
        if self._group.size > 1:
            messages = self._steps[step]
            sums = torch.zeros(sum(messages.asked), dtype=torch.float32, device=self._group.device)
            for name, table in self._tables.items():
                first, starts = table.spec.inbox.start, messages.places[name].asked
                self._kernels.add_rows(first, sums, starts, gradients[name])
            landing = self._buffer(messages.served)
            sent = sums.to(self._wire)
            wait = self._group.exchange(sent, messages.asked, landing, messages.served)
            self._pushes.append((wait, messages, landing))

    def collect(self, own: Gradients, last: bool) -> Gradients:
        """Our own gradients and those returned. A block's last step leaves none under way."""
        found = {name: list(parts) for name, parts in own.items()}
        while len(self._pushes) > (0 if last else self._delay):
            wait, messages, landing = self._pushes.popleft()
            wait()
            for name, table in self._tables.items():
                at = messages.places[name]
                returned = table.values.new_empty(len(at.served), table.width)
                self._kernels.unpack_rows(landing, returned, at.served)
                found[name].append((at.served_rows, returned))
        return found

    def update(self, gradients: Gradients, lr_scale: float) -> None:
        """One optimizer step on the rows that this worker owns."""
        for name, table in self._tables.items():
            spec, marks = table.spec, self._marks[name]
            if len(marks):
                rows = table.values[: len(marks)], table.state
                rate = lr_scale * spec.lr
                self._kernels.update_rows(spec.optimizer, *rows, gradients[name], rate, marks)

    def _buffer(self, sizes: list[int]) -> Tensor:
        return torch.empty(sum(sizes), dtype=self._wire, device=self._group.device)
