"""Copies rows between the parking and a staging area on the device, behind the compute."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain

import torch

from distkge.parallel.parking import Area, Parking, Run
from distkge.parallel.rows import cut

PIECES = 8  # of the staging area, so that a partition comes in while the last is still going out


class Courier:
    """Each direction has a thread, and on a GPU a stream. A finished task is a finished copy."""

    def __init__(self, parking: Parking, staging: Area) -> None:
        self._parking, self._staging = parking, staging
        self._device, self._piece = staging[0].device, len(staging[0]) // PIECES + 1
        self._torch = torch.get_device_module(self._device)
        # CUDA graphs are captured on streams from the pool of normal priority. These never are.
        self._out, self._in = (
            (ThreadPoolExecutor(1), self._torch.Stream(priority=-1)) for _ in range(2)
        )
        self._tasks: defaultdict[int, list[Future]] = defaultdict(list)  # by place

    def start(self, leaving: Iterable[Run], arriving: Iterable[Run]) -> None:
        """Write runs out of the staging area, and read others into it."""
        ready = self._torch.Event()
        ready.record()  # the device may be well behind this thread

        def submit(lane: tuple, move: Callable, run: Run, after: list[Future]) -> Future:
            def copy() -> None:
                for task in after:
                    task.result()
                self._torch.set_device(self._device)
                with self._torch.stream(lane[1]):
                    ready.wait()
                    move(run, self._staging)

            self._tasks[run.place].append(task := lane[0].submit(copy))
            return task

        going = sorted(self._cut(leaving), key=lambda run: run.at)
        writes = [submit(self._out, self._parking.write, run, []) for run in going]
        starts, of_place = [run.at for run in going], {r.place: i + 1 for i, r in enumerate(going)}

        def needed(run: Run) -> int:
            """The writes that free a run's room, and bring its place up to date."""
            return max(bisect_left(starts, run.at + len(run.rows)), of_place.get(run.place, 0))

        for run in sorted(self._cut(arriving), key=needed):
            submit(self._in, self._parking.read, run, writes[: needed(run)][-1:])

    def wait_for(self, place: int) -> None:
        for task in self._tasks[place]:
            task.result()

    def wait(self) -> None:
        for task in chain(*self._tasks.values()):
            task.result()
        self._tasks.clear()

    def close(self) -> None:
        for pool, _ in self._in, self._out:
            pool.shutdown(cancel_futures=True)

    def _cut(self, runs: Iterable[Run]) -> list[Run]:
        return [
            Run(place, piece, at + piece.start - rows.start)
            for place, rows, at in runs
            for piece in cut(rows, self._piece)
        ]
