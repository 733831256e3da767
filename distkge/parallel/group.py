"""The workers of a job, and the few collectives that they use. One worker sends nothing."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from distkge.parallel.transport import Backend, Transport, Wait
from distkge.support.errors import EXPECTED, decode, encode

T = TypeVar("T")
CPU = torch.device("cpu")
FEW = 1024  # values, that are cheaper to send to everyone than to reduce


@dataclass
class Group:
    """A collective is a call that every rank must make, in the same order and from one thread."""

    device: torch.device = CPU
    rank: int = 0
    nodes: tuple[int, ...] = (0,)  # for each rank, the first rank on its machine
    gloo: Backend | None = None
    nccl: Backend | None = None  # only if every rank has a card of its own
    host: Transport | None = None  # what exchanges host tensors: gloo, or something faster
    patient: Any = None  # a gloo group that does not time out, to wait for long work
    bytes_sent: int = 0  # by `exchange`, to other ranks
    bytes_between_nodes: int = 0  # those of them that left this node

    @property
    def size(self) -> int:
        return len(self.nodes)

    @property
    def local_size(self) -> int:
        """The ranks on this machine."""
        return self.nodes.count(self.nodes[self.rank])

    @property
    def node(self) -> range:
        """Those ranks, which a launcher numbers in a row."""
        return range(self.nodes[self.rank], self.nodes[self.rank] + self.local_size)

    @property
    def is_one_node(self) -> bool:
        return self.local_size == self.size

    def close(self) -> None:
        """End gloo's threads: one that frees a tensor while Python exits aborts the process.

        Ending them waits for their work, so an error in the middle of an exchange leaves them.
        """
        if self.gloo and not self.gloo.under_way:
            for group in *self.gloo.groups, self.patient:
                dist.destroy_process_group(group)
            self.gloo.groups.clear()
            self.gloo.group = self.gloo = self.host = self.patient = None

    def share(self, count: int) -> range:
        """This rank's even share of range(count)."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def sum(self, values: Tensor) -> Tensor:
        return self._reduce(values, dist.ReduceOp.SUM)

    def max(self, value: int) -> int:
        return int(self.maximum(torch.tensor(value)))

    def maximum(self, values: Tensor) -> Tensor:
        return self._reduce(values, dist.ReduceOp.MAX)

    def exchange(
        self, sent: Tensor, sent_rows: Sequence[int], received: Tensor, received_rows: Sequence[int]
    ) -> Wait:
        """Start sending each rank its count of rows. Call the result to wait for the arrivals.

        Without NCCL, a card's tensors go through the host.
        """
        if self.host is None:
            received.copy_(sent)
            return lambda: None
        if len(sent):
            size, near = sent.nbytes // len(sent), sent_rows[self.node.start : self.node.stop]
            self.bytes_sent += size * (len(sent) - sent_rows[self.rank])
            self.bytes_between_nodes += size * (len(sent) - sum(near))
        transport = self.nccl if sent.is_cuda and self.nccl else self.host
        sent = (sent if transport is self.nccl else sent.cpu()).contiguous()
        landing = received if received.device == sent.device else sent.new_empty(received.shape)
        finish = transport.exchange(sent, [*sent_rows], landing, [*received_rows])

        def wait() -> None:
            finish()
            if landing is not received:
                received.copy_(landing)

        return wait

    def all_to_all(self, rows: Tensor) -> Tensor:
        """Send rows[i] to rank i. Row i of the result comes from rank i."""
        received, ones = rows.new_empty(rows.shape), [1] * self.size
        self.exchange(rows, ones, received, ones)()
        return received

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value. It waits for as long as the others are alive."""
        if self.gloo is None:
            return [value]
        dist.barrier(self.patient)
        text = json.dumps(value).encode()
        mine = torch.frombuffer(bytearray(text.ljust(self.max(len(text)))), dtype=torch.uint8)
        texts = [torch.empty_like(mine) for _ in range(self.size)]
        dist.all_gather(texts, mine, group=self.gloo.group)
        return [json.loads(text.numpy().tobytes()) for text in texts]

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Run work that has no collectives. If it fails on one rank, it fails on all."""
        try:
            yield
        except EXPECTED as error:
            self.gather(encode(error))
            raise
        for failure in filter(None, self.gather(None)):
            raise decode(*failure)

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Run work on rank 0 alone, and give every rank its JSON result or its error."""
        with self.sharing_errors():
            result = work() if self.rank == 0 else None
        return self.gather(result)[0]

    def _reduce(self, values: Tensor, operation: Any) -> Tensor:
        if self.gloo is None:
            return values
        is_near = self.is_one_node and self.host is not self.gloo
        if is_near and values.is_cpu and values.numel() <= FEW:
            everyone = self.all_to_all(values.expand(self.size, *values.shape))
            return everyone.sum(0) if operation == dist.ReduceOp.SUM else everyone.amax(0)
        backend = self.nccl if values.is_cuda and self.nccl else self.gloo
        result = values.to(values.device if backend is self.nccl else CPU, copy=True)
        dist.all_reduce(result, operation, group=backend.group)
        return result.to(values.device)
