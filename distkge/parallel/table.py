"""A worker's partitions of a table, with their optimizer state. Each row has one writable copy."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from distkge.parallel.directory import BASE, LENGTH, SIZE, SKIP, Directory
from distkge.parallel.group import Group
from distkge.parallel.parking import Parking
from distkge.parallel.rows import cut
from distkge.parallel.schedule import Layout, Round

PIECE_FLOATS = 1 << 22  # the size of what is read, sent or saved at once
VALUES, STATE = 0, 1  # the two parts of a row


class Table:
    """On the device, `values` holds the rows of `layout`, an inbox for rows that the parameter
    server fetches, and one last row that stands in for padding.
    """

    def __init__(
        self,
        layout: Layout,
        widths: tuple[int, int],
        inbox: int,
        group: Group,
        parking: Parking | None = None,
    ) -> None:
        self.layout, self.widths, self._group, self._parking = layout, widths, group, parking
        self.count, self.width = layout.count, widths[VALUES]
        self.values = torch.zeros(layout.rows + inbox + 1, self.width, device=group.device)
        self.state = torch.zeros(layout.rows, widths[STATE], device=group.device)
        self.holdings = layout.home()
        self._piece = max(1, PIECE_FLOATS // max(widths))
        self._slots = list(range(layout.slots))  # the place that is in each slot of the device
        self._visits: list[tuple[int, range, int]] = []  # (place, its rows, where they are here)
        self._transit: Iterator[None] = iter(())

    def spans(self) -> list[range]:
        held = sorted(self.holdings[self._group.rank])
        return [span for one in held for span in cut(self.layout.ids(one), self._piece)]

    def read(self, span: range, part: int = VALUES) -> Tensor:
        """One of the spans, once the table is settled."""
        return self._get(*self._locate(span), part)

    def fill(self, holdings: np.ndarray, source: Callable[[range, int], Tensor]) -> None:
        """Take these holdings, with each span's two parts from `source`."""
        self.holdings = holdings
        for place in range(self.layout.slots, self.layout.places):  # a short partition's last row
            for part, width in enumerate(self.widths):
                self._put(place, self.layout.capacity - 1, part, torch.zeros(1, width))
        for span in self.spans():
            place, rows = self._locate(span)
            for part in (VALUES, STATE):
                self._put(place, rows.start, part, source(span, part))
        self.values[-1] = source(range(1), VALUES)[0]  # padding must score like any other row

    def resident_ids(self) -> Tensor:
        """The id in each writable row, or -1, when nothing is parked."""
        ids = torch.full((self.layout.places, self.layout.capacity), -1, dtype=torch.int32)
        for row, held in zip(
            ids, map(self.layout.ids, self.holdings[self._group.rank]), strict=True
        ):
            row[: len(held)] = torch.arange(held.start, held.stop)
        return ids.flatten()

    def hold(self, round_: Round, directory: Directory) -> None:
        """Collective: bring the rows to where the directory has them."""
        self.settle()
        self._transit = self._hand_over(round_.holdings)
        if not round_.moving.any():
            self._finish_transit()
        if self._parking:
            self._swap(list(round_.pair))
            self._visits = self._runs(round_, directory)
            for place, rows, at in self._visits:
                self._copy(self._parking.read, place, rows, at)

    def prefetch(self, round_: Round, directory: Directory) -> None:
        """Start reading from disk what `hold` will next need."""
        if self._parking:
            whole = [
                (p, range(self.layout.capacity), 0) for p in round_.pair if p not in self._slots
            ]
            for place, rows, _ in whole + self._runs(round_, directory):
                for part, width in enumerate(self.widths):
                    self._parking.prefetch(place, self._offset(rows.start, part), len(rows) * width)

    def advance(self) -> None:
        """Collective: send the next piece of the partitions that move behind the compute."""
        next(self._transit, None)

    def settle(self) -> None:
        """Collective: complete any hand-over, and write visiting rows back to their partitions."""
        self._finish_transit()
        for place, rows, at in self._visits:
            assert self._parking
            self._copy(self._parking.write, place, rows, at)

    def _finish_transit(self) -> None:
        for _ in self._transit:
            pass

    def _hand_over(self, holdings: np.ndarray) -> Iterator[None]:
        """Swap partitions in place, a piece at a time, pausing while each piece is under way."""
        before, self.holdings = self.holdings, holdings
        changed = before != holdings
        if not changed.any():
            return
        places = np.flatnonzero(changed[self._group.rank])
        leaving, to = self._peers(places, before, holdings)
        arriving, sources = self._peers(places, holdings, before)
        step = max(1, PIECE_FLOATS // sum(self.widths) // int(changed.sum(1).max()))
        for rows in cut(range(self.layout.capacity), step):
            sent = self.values.new_empty(len(places), len(rows), sum(self.widths))
            for piece, place in zip(sent, leaving, strict=True):
                torch.cat([self._get(place, rows, part) for part in (VALUES, STATE)], 1, out=piece)
            received = torch.empty_like(sent)
            wait = self._group.exchange(sent, to, received, sources)
            yield
            wait()
            for piece, place in zip(received, arriving, strict=True):
                for part, values in enumerate(piece.split(list(self.widths), 1)):
                    self._put(place, rows.start, part, values)

    def _peers(self, places: np.ndarray, here: np.ndarray, there: np.ndarray) -> tuple[list, list]:
        """Our places, ordered by who holds their partitions `there`; and a count for each rank."""
        partitions = here[self._group.rank, places]
        peers = np.argsort(there, axis=None)[partitions] // self.layout.places
        order = np.lexsort((partitions, peers))
        return places[order].tolist(), np.bincount(peers, minlength=len(here)).tolist()

    def _swap(self, slots: list[int]) -> None:
        assert self._parking
        changed = [slot for slot, place in enumerate(slots) if place != self._slots[slot]]
        capacity = self.layout.capacity
        for move, places in (self._parking.write, self._slots), (self._parking.read, slots):
            for slot in changed:
                self._copy(move, places[slot], range(capacity), slot * capacity)
        self._slots = slots

    def _runs(self, round_: Round, directory: Directory) -> list[tuple[int, range, int]]:
        runs = []
        for place, partition in enumerate(round_.holdings[self._group.rank]):
            at, skip, length, size = directory.entries[
                partition, [BASE, SKIP, LENGTH, SIZE]
            ].tolist()
            if place not in round_.pair:
                first = range(skip, min(size, skip + length))
                runs += [(place, first, at), (place, range(length - len(first)), at + len(first))]
        return runs

    def _copy(self, move: Callable, place: int, rows: range, at: int) -> None:
        """Read or write rows of a parked place, which are at `at` on the device."""
        for part, here in enumerate((self.values, self.state)):
            move(place, self._offset(rows.start, part), here[at : at + len(rows)])

    def _locate(self, span: range) -> tuple[int, range]:
        held = map(self.layout.ids, self.holdings[self._group.rank])
        place, ids = next((place, ids) for place, ids in enumerate(held) if span.start in ids)
        return place, range(span.start - ids.start, span.stop - ids.start)

    def _get(self, place: int, rows: range, part: int) -> Tensor:
        if place in self._slots:
            at = self._slots.index(place) * self.layout.capacity + rows.start
            return (self.values, self.state)[part][at : at + len(rows)]
        assert self._parking
        values = self.values.new_empty(len(rows), self.widths[part])
        self._parking.read(place, self._offset(rows.start, part), values)
        return values

    def _put(self, place: int, start: int, part: int, values: Tensor) -> None:
        if place in self._slots:
            self._get(place, range(start, start + len(values)), part).copy_(values)
        else:
            assert self._parking
            self._parking.write(place, self._offset(start, part), values)

    def _offset(self, row: int, part: int) -> int:
        """A parked place holds all its values, then all its state."""
        return part * self.layout.capacity * self.width + row * self.widths[part]
