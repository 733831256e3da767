"""Keeps on the device the rows that training needs, while a worker's other partitions are parked.

The device has two whole partitions, in its two slots, and a sample of each of the others. While a
row is there, that copy is the true one. With a staging area, the next rows arrive in it during the
compute, are swapped with the last ones on the device, and those leave during the compute.
"""

from collections import defaultdict
from collections.abc import Iterable

from torch import Tensor

from distkge.parallel.schedule import Partitioning
from distkge.tables.copier import AsyncCopier
from distkge.tables.parking import Area, Parking, RowSpan
from distkge.tables.reader import overlap

SWAP_FLOATS = {"cpu": 1 << 18, "cuda": 1 << 22}  # at once: within the cache; worth a launch

Region = tuple[range, int]  # rows of the device, and where the staging area has room for them


class DeviceCache:
    def __init__(self, layout: Partitioning, area: Area, parking: Parking) -> None:
        self._layout, self._area, self._parking = layout, area, parking
        self._staging = {k: v.new_empty(layout.staging, v.shape[1]) for k, v in area.items()}
        self._copier = AsyncCopier(parking, self._staging)
        self._spans = [whole(layout, slot, slot) for slot in range(layout.slots)]
        self._staged: dict[RowSpan, RowSpan] = {}  # where each is bound, and where it waits

    def slot_of(self, local: int) -> RowSpan | None:
        return next((x for x in self._spans[: self._layout.slots] if x.local == local), None)

    def read(self, span: RowSpan, area: Area) -> None:
        """Copy the latest values of a parked partition's rows into the area."""
        self._copier.wait_for(span.local)
        self._parking.read(span, area)
        _overlay(self._spans, self._area, [span], area)

    def write(self, span: RowSpan, area: Area) -> None:
        """Set a parked partition's rows from the area, in every copy of them."""
        self._park(span, area)
        _overlay([span], area, self._spans, self._area)

    def hold(self, spans: list[RowSpan], upcoming: list[RowSpan]) -> None:
        """Make `spans` the rows on the device, and park those that they displace.

        The first spans are the whole partitions of the slots. Copying `upcoming`, which will be
        asked for next, then begins in the background.
        """
        self._copier.wait()
        leaving, arriving, regions = self._changes(spans)
        behind, room = _through(leaving, regions), _through(arriving, regions)
        for span in leaving:
            if span not in behind:
                self._park(span, self._area)
        self._exchange(regions)
        for span in arriving:
            if span not in room or self._staged.get(span) != room[span]:
                self._parking.read(span, self._area)
        _overlay(behind.values(), self._staging, arriving, self._area)  # trained since being read
        self._spans = spans

        _, arriving, regions = self._changes(upcoming)
        self._staged = _through(arriving, regions)
        self._copier.start(behind.values(), self._staged.values())
        for span in arriving:
            self._parking.prefetch(span, self._area)

    def close(self) -> None:
        self._copier.close()
        self._parking.close()

    def _park(self, span: RowSpan, area: Area) -> None:
        self._copier.wait_for(span.local)
        self._parking.write(span, area)
        _overlay([span], area, self._staged.values(), self._staging)

    def _changes(self, spans: list[RowSpan]) -> tuple[list[RowSpan], list[RowSpan], list[Region]]:
        """The spans that leave and arrive, and the regions that pass through the staging area."""
        layout = self._layout
        staying = set(spans[: layout.slots]) & set(self._spans[: layout.slots])
        leaving, arriving = ([r for r in both if r not in staying] for both in (self._spans, spans))
        samples = range(layout.slots * layout.capacity, layout.first_hub)
        slots = [range(r.at, r.at + layout.capacity) for r in arriving if r.at < samples.start]
        regions = list(zip([samples, *slots], (0, len(samples)), strict=False))
        return leaving, arriving, regions if layout.staged else []

    def _exchange(self, regions: list[Region]) -> None:
        for rows, at in regions:
            for part, values in self._area.items():
                _swap(values[rows.start : rows.stop], self._staging[part][at : at + len(rows)])


def whole(layout: Partitioning, local: int, slot: int) -> RowSpan:
    return RowSpan(local, range(layout.capacity), slot * layout.capacity)


def _through(spans: list[RowSpan], regions: list[Region]) -> dict[RowSpan, RowSpan]:
    """The spans that lie in the regions, with their places in the staging area."""
    return {
        span: span._replace(at=at + span.at - rows.start)
        for span in spans
        for rows, at in regions
        if span.at in rows
    }


def _overlay(
    sources: Iterable[RowSpan], source: Area, targets: Iterable[RowSpan], target: Area
) -> None:
    """Copy the rows, and the parts, that both sides have."""
    by_local = defaultdict(list)
    for span in sources:
        by_local[span.local].append(span)
    for to in targets:
        for span in by_local[to.local]:
            if rows := overlap(span.rows, to.rows):
                a, b = span.part(rows), to.part(rows)
                for part in source.keys() & target.keys():
                    b.of(target[part]).copy_(a.of(source[part]))


def _swap(a: Tensor, b: Tensor) -> None:
    piece = SWAP_FLOATS[a.device.type]
    for x, y in zip(a.view(-1).split(piece), b.view(-1).split(piece), strict=True):
        kept = x.clone()
        x.copy_(y)
        y.copy_(kept)
