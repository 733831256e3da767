"""Copies rows between the parking and a staging area on the device, behind the compute."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain

import torch

from distkge.tables.parking import Area, Parking, RowSpan
from distkge.tables.reader import cut

PIECES = 8  # of the staging area, so that a partition comes in while the last is still going out


class AsyncCopier:
    """Each direction has a thread, and on a GPU a stream. A finished task is a finished copy."""

    def __init__(self, parking: Parking, staging: Area) -> None:
        self._parking, self._staging = parking, staging
        self._device, self._piece = staging[0].device, len(staging[0]) // PIECES + 1
        self._torch = torch.get_device_module(self._device)
        # CUDA graphs are captured on streams from the pool of normal priority. These never are.
        lanes = ((ThreadPoolExecutor(1), self._torch.Stream(priority=-1)) for _ in range(2))
        self._out, self._in = lanes
        self._tasks: defaultdict[int, list[Future]] = defaultdict(list)  # by partition

    def start(self, leaving: Iterable[RowSpan], arriving: Iterable[RowSpan]) -> None:
        """Begin to write `leaving` out of the staging area, and to read `arriving` into it."""
        ready = self._torch.Event()
        ready.record()  # the device may be well behind this thread

        def submit(lane: tuple, move: Callable, span: RowSpan, after: list[Future]) -> Future:
            def copy() -> None:
                for task in after:
                    task.result()
                self._torch.set_device(self._device)
                with self._torch.stream(lane[1]):
                    ready.wait()
                    move(span, self._staging)

            self._tasks[span.local].append(task := lane[0].submit(copy))
            return task

        going = sorted(self._cut(leaving), key=lambda span: span.at)
        writes = [submit(self._out, self._parking.write, span, []) for span in going]
        starts, of_local = (
            [span.at for span in going],
            {r.local: i + 1 for i, r in enumerate(going)},
        )

        def needed(span: RowSpan) -> int:
            """The writes that free a span's room, and bring its partition up to date."""
            return max(bisect_left(starts, span.at + len(span.rows)), of_local.get(span.local, 0))

        for span in sorted(self._cut(arriving), key=needed):
            submit(self._in, self._parking.read, span, writes[: needed(span)][-1:])

    def wait_for(self, local: int) -> None:
        for task in self._tasks[local]:
            task.result()

    def wait(self) -> None:
        for task in chain(*self._tasks.values()):
            task.result()
        self._tasks.clear()

    def close(self) -> None:
        for pool, _ in self._in, self._out:
            pool.shutdown(cancel_futures=True)

    def _cut(self, spans: Iterable[RowSpan]) -> list[RowSpan]:
        return [span.part(rows) for span in spans for rows in cut(span.rows, self._piece)]
