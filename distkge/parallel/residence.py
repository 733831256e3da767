"""Which rows of a worker's places are on its device, when the others are parked.

The device has two whole places in its slots, and a run of visitors from each of the others. Those
copies are the true ones. With a staging area, the next rows arrive there during the compute, change
places with the last ones in one pass over the device's memory, and those leave during the compute.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable

from torch import Tensor

from distkge.parallel.courier import Courier
from distkge.parallel.parking import Area, Parking, Run
from distkge.parallel.rows import overlap
from distkge.parallel.schedule import Layout

SWAP_FLOATS = {"cpu": 1 << 18, "cuda": 1 << 22}  # at once: within the cache; worth a launch

Region = tuple[range, int]  # rows of the device, and where the staging area has room for them


class Residence:
    def __init__(self, layout: Layout, area: Area, parking: Parking) -> None:
        self._layout, self._area, self._parking = layout, area, parking
        self._staging = {k: v.new_empty(layout.staging, v.shape[1]) for k, v in area.items()}
        self._courier = Courier(parking, self._staging)
        self._runs = [whole(layout, slot, slot) for slot in range(layout.slots)]
        self._staged: dict[Run, Run] = {}  # where each is bound, and where it waits

    def slot_of(self, place: int) -> Run | None:
        return next((run for run in self._runs[: self._layout.slots] if run.place == place), None)

    def read(self, run: Run, area: Area) -> None:
        """The latest rows of a parked place."""
        self._courier.wait_for(run.place)
        self._parking.read(run, area)
        _overlay(self._runs, self._area, [run], area)

    def write(self, run: Run, area: Area) -> None:
        """Set rows of a parked place, in every copy of them."""
        self._park(run, area)
        _overlay([run], area, self._runs, self._area)

    def hold(self, runs: list[Run], upcoming: list[Run], unready: Collection[int]) -> None:
        """Bring runs to the device, slots first. Start on the upcoming ones, bar unready places."""
        self._courier.wait()
        leaving, arriving, regions = self._changes(runs)
        behind, room = _through(leaving, regions), _through(arriving, regions)
        for run in leaving:
            if run not in behind:
                self._park(run, self._area)
        self._exchange(regions)
        for run in arriving:
            if run not in room or self._staged.get(run) != room[run]:
                self._parking.read(run, self._area)
        _overlay(behind.values(), self._staging, arriving, self._area)  # trained since being read
        self._runs = runs

        _, arriving, regions = self._changes(upcoming)
        self._staged = _through([run for run in arriving if run.place not in unready], regions)
        self._courier.start(behind.values(), self._staged.values())
        for run in arriving:
            self._parking.prefetch(run, self._area)

    def close(self) -> None:
        self._courier.close()
        self._parking.close()

    def _park(self, run: Run, area: Area) -> None:
        self._courier.wait_for(run.place)
        self._parking.write(run, area)
        _overlay([run], area, self._staged.values(), self._staging)

    def _changes(self, runs: list[Run]) -> tuple[list[Run], list[Run], list[Region]]:
        """What leaves and arrives. The visitors and one slot pass through the staging area."""
        layout = self._layout
        staying = set(runs[: layout.slots]) & set(self._runs[: layout.slots])
        leaving, arriving = ([r for r in both if r not in staying] for both in (self._runs, runs))
        visitors = range(layout.slots * layout.capacity, layout.rows)
        slots = [range(r.at, r.at + layout.capacity) for r in arriving if r.at < visitors.start]
        regions = list(zip([visitors, *slots], (0, len(visitors)), strict=False))
        return leaving, arriving, regions if layout.staged else []

    def _exchange(self, regions: list[Region]) -> None:
        for rows, at in regions:
            for part, values in self._area.items():
                _swap(values[rows.start : rows.stop], self._staging[part][at : at + len(rows)])


def whole(layout: Layout, place: int, slot: int) -> Run:
    return Run(place, range(layout.capacity), slot * layout.capacity)


def _through(runs: list[Run], regions: list[Region]) -> dict[Run, Run]:
    """The runs that lie in the regions, with their places in the staging area."""
    return {
        run: run._replace(at=at + run.at - rows.start)
        for run in runs
        for rows, at in regions
        if run.at in rows
    }


def _overlay(sources: Iterable[Run], source: Area, targets: Iterable[Run], target: Area) -> None:
    """Copy the rows, and the parts, that both sides have."""
    by_place = defaultdict(list)
    for run in sources:
        by_place[run.place].append(run)
    for to in targets:
        for run in by_place[to.place]:
            if rows := overlap(run.rows, to.rows):
                a, b = (Run(r.place, rows, r.at + rows.start - r.rows.start) for r in (run, to))
                for part in source.keys() & target.keys():
                    b.of(target[part]).copy_(a.of(source[part]))


def _swap(a: Tensor, b: Tensor) -> None:
    piece = SWAP_FLOATS[a.device.type]
    for x, y in zip(a.view(-1).split(piece), b.view(-1).split(piece), strict=True):
        kept = x.clone()
        x.copy_(y)
        y.copy_(kept)
