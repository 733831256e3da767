"""A worker's partitions of a table, with their optimizer state. Each row has one writable copy."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from distkge.parallel.directory import BASE, LENGTH, SIZE, SKIP, Visit
from distkge.parallel.group import Group
from distkge.parallel.parking import Parking, Run
from distkge.parallel.residence import Residence, whole
from distkge.parallel.rows import cut
from distkge.parallel.schedule import Layout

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
        self.layout, self.widths, self._group = layout, widths, group
        self.count, self.width = layout.count, widths[VALUES]
        self.values = torch.zeros(
            layout.rows + inbox + 1, self.width, dtype=torch.float32, device=group.device
        )
        self.state = self.values.new_zeros(layout.rows, widths[STATE])
        self.holdings = layout.home()
        self._piece = max(1, PIECE_FLOATS // max(widths))
        self._area = {VALUES: self.values, STATE: self.state}
        self._residence = parking and Residence(layout, self._area, parking)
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
                self._put(place, self.layout.capacity - 1, part, self.values.new_zeros(1, width))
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

    def hold(self, visit: Visit, upcoming: Visit | None) -> None:
        """Collective: bring the rows to where a visit has them, and start fetching the next."""
        self.settle()
        self._transit = self._hand_over(visit.round.holdings)
        # Rounds with no edges are skipped, so more may be due than this round moves.
        if (self.holdings != visit.round.holdings)[~visit.round.moving].any():
            self.settle()
        if self._residence:
            moving = np.flatnonzero(visit.round.moving[self._group.rank]).tolist()
            next_runs = self._runs(upcoming) if upcoming else []
            self._residence.hold(self._runs(visit), next_runs, moving)

    def advance(self) -> None:
        """Collective: send the next piece of the partitions that move behind the compute."""
        next(self._transit, None)

    def settle(self) -> None:
        """Collective: complete any hand-over."""
        for _ in self._transit:
            pass

    def close(self) -> None:
        if self._residence:
            self._residence.close()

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

    def _runs(self, visit: Visit) -> list[Run]:
        """The pair, and the visitors. Those of a place may wrap around its end."""
        pair = visit.round.pair
        runs = [whole(self.layout, place, slot) for slot, place in enumerate(pair)]
        held = visit.directory.entries[visit.round.holdings[self._group.rank]]
        for place, entry in enumerate(held):
            at, skip, length, size = entry[[BASE, SKIP, LENGTH, SIZE]].tolist()
            if place not in pair:
                first = range(skip, min(size, skip + length))
                rest = Run(place, range(length - len(first)), at + len(first))
                runs += [run for run in (Run(place, first, at), rest) if run.rows]
        return runs

    def _locate(self, span: range) -> tuple[int, range]:
        held = map(self.layout.ids, self.holdings[self._group.rank])
        place, ids = next((place, ids) for place, ids in enumerate(held) if span.start in ids)
        return place, range(span.start - ids.start, span.stop - ids.start)

    def _slot(self, place: int) -> Run | None:
        if self._residence:
            return self._residence.slot_of(place)
        return whole(self.layout, place, place)

    def _get(self, place: int, rows: range, part: int) -> Tensor:
        if slot := self._slot(place):
            return slot.of(self._area[part])[rows.start : rows.stop]
        assert self._residence
        values = self.values.new_empty(len(rows), self.widths[part])
        self._residence.read(Run(place, rows, 0), {part: values})
        return values

    def _put(self, place: int, start: int, part: int, values: Tensor) -> None:
        rows = range(start, start + len(values))
        if self._slot(place):
            self._get(place, rows, part).copy_(values)
        else:
            assert self._residence
            self._residence.write(Run(place, rows, 0), {part: values.contiguous()})
