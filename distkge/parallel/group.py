"""The workers of a job, and the few collectives that they use. One worker sends nothing."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from distkge.errors import EXPECTED, decode, encode
from distkge.parallel.sockets import Sockets

T = TypeVar("T")
CPU = torch.device("cpu")
FEW = 1024  # values, that are cheaper to send to everyone than to reduce


class Group:
    """Every rank must make the same calls, in the same order, from one thread.

    Host tensors travel over gloo, and device tensors over NCCL. Ranks that share a GPU have no
    NCCL, so their tensors go through the host.
    """

    def __init__(
        self,
        device: torch.device = CPU,
        rank: int = 0,
        size: int = 1,
        local_size: int = 1,
        gloo: Any = None,
        nccl: Any = None,
        patient: Any = None,
    ) -> None:
        self.device, self.rank, self.size = device, rank, size
        self.local_size = local_size  # the ranks on this machine
        self.bytes_sent = 0  # by `exchange`, to other ranks
        self.sockets: Sockets | None = None  # in place of gloo, within one machine
        self._gloo, self._nccl = gloo, nccl
        self._patient = patient  # a gloo group that does not time out, to wait for long work
        self._under_way = 0  # exchanges over gloo

    @property
    def has_nccl(self) -> bool:
        return self._nccl is not None

    def close(self) -> None:
        """End gloo's threads: one that frees a tensor while Python exits aborts the process.

        Ending them waits for their work, so an error in the middle of an exchange leaves them.
        """
        if not self._under_way:
            for backend in self._gloo, self._patient:
                dist.destroy_process_group(backend)
            self._gloo = self._patient = None

    def share(self, count: int) -> range:
        """This rank's even share of range(count)."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def sum(self, values: Tensor) -> Tensor:
        return self._reduce(values, dist.ReduceOp.SUM)

    def max(self, value: int) -> int:
        return int(self._reduce(torch.tensor(value), dist.ReduceOp.MAX))

    def exchange(
        self, sent: Tensor, sent_rows: Sequence[int], received: Tensor, received_rows: Sequence[int]
    ) -> Callable[[], None]:
        """Start sending each rank its count of rows. Call the result to wait for the arrivals."""
        if self._gloo is None:
            received.copy_(sent)
            return lambda: None
        if len(sent):
            self.bytes_sent += sent.nbytes // len(sent) * (len(sent) - sent_rows[self.rank])
        backend, device = self._route(sent)
        sent = sent.to(device).contiguous()
        landing = received if received.device == device else torch.empty_like(received, device=CPU)
        threaded = backend is self._gloo and not self.sockets
        self._under_way += threaded
        if self.sockets and backend is self._gloo:
            finish = self.sockets.exchange(sent, list(sent_rows), landing, list(received_rows))
        else:
            work: Any = dist.all_to_all_single(
                landing, sent, list(received_rows), list(sent_rows), group=backend, async_op=True
            )
            finish = work.wait

        def wait() -> None:
            finish()
            self._under_way -= threaded
            if landing is not received:
                received.copy_(landing)

        return wait

    def transpose(self, rows: Tensor) -> Tensor:
        """Send rows[i] to rank i. Row i of the result comes from rank i."""
        received, ones = rows.new_empty(rows.shape), [1] * self.size
        self.exchange(rows, ones, received, ones)()
        return received

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value. It waits for as long as the others are alive."""
        if self._gloo is None:
            return [value]
        dist.barrier(self._patient)
        text = json.dumps(value).encode()
        mine = torch.frombuffer(bytearray(text.ljust(self.max(len(text)))), dtype=torch.uint8)
        texts = [torch.empty_like(mine) for _ in range(self.size)]
        dist.all_gather(texts, mine, group=self._gloo)
        return [json.loads(text.numpy().tobytes()) for text in texts]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Run work that has no collectives. If it fails on one rank, it fails on all."""
        try:
            yield
        except EXPECTED as error:
            self.gather(encode(error))
            raise
        for failure in self.gather(None):
            if failure:
                raise decode(*failure)

    def first(self, work: Callable[[], T]) -> T:
        """Run work on rank 0 alone, and give every rank its JSON result or its error."""
        with self.together():
            result = work() if self.rank == 0 else None
        return self.gather(result)[0]

    def _reduce(self, values: Tensor, operation: Any) -> Tensor:
        if self._gloo is None:
            return values
        if self.sockets and values.is_cpu and values.numel() <= FEW:
            everyone = self.transpose(values.expand(self.size, *values.shape))
            return everyone.sum(0) if operation == dist.ReduceOp.SUM else everyone.amax(0)
        backend, device = self._route(values)
        result = values.to(device, copy=True)
        dist.all_reduce(result, operation, group=backend)
        return result.to(values.device)

    def _route(self, values: Tensor) -> tuple[Any, torch.device]:
        direct = values.is_cuda and self._nccl is not None
        return (self._nccl, values.device) if direct else (self._gloo, CPU)
