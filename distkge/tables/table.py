"""A worker's partitions of a table, with their optimizer state. Each row has one writable copy."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from distkge.parallel.directory import BASE, LENGTH, SIZE, SKIP, Subround
from distkge.parallel.group import Group
from distkge.tables.cache import DeviceCache, whole
from distkge.tables.parking import Parking, RowSpan
from distkge.tables.reader import cut
from distkge.tables.spec import PIECE_FLOATS, TableSpec

VALUES, STATE = 0, 1  # the two parts of a row


class Table:
    """A worker's part of a table. Its partitions are numbered from 0 by a `local` index.

    `values` is [rows on the device + inbox + 1, width]. The inbox takes the rows that the parameter
    server fetches, and the last row stands in for padding. Only the first rows have `state`.
    """

    def __init__(self, spec: TableSpec, group: Group, parking: Parking | None = None) -> None:
        layout, widths = spec.layout, spec.widths
        self.spec, self.layout, self.widths, self._group = spec, layout, widths, group
        self.count, self.width = layout.count, spec.width
        size = spec.inbox.stop + 1, spec.width
        self.values = torch.zeros(size, dtype=spec.dtype, device=group.device)
        self.state = self.values.new_zeros(layout.rows, widths[STATE])
        self.frozen: Tensor | None = None  # bool [count]: the ids whose rows must not change
        self.holdings = layout.home()
        self._area = {VALUES: self.values, STATE: self.state}
        self._cache = parking and DeviceCache(layout, self._area, parking)
        self._transit: Iterator[None] = iter(())

    def spans(self) -> list[range]:
        """The ids that this worker holds, in pieces small enough to read at once."""
        held = sorted(self.holdings[self._group.rank])
        return [span for one in held for span in cut(self.layout.ids(one), self.spec.piece)]

    def read(self, span: range, part: int = VALUES) -> Tensor:
        """The values or the state of one of the `spans`. No hand-over may be under way."""
        return self._get(*self._locate(span), part)

    def fill(self, holdings: np.ndarray, source: Callable[[range, int], Tensor]) -> None:
        """Take these holdings, with each span's two parts from `source`."""
        self.holdings = holdings
        for local in range(self.layout.slots, self.layout.per_worker):  # a short one's last row
            for part, width in enumerate(self.widths):
                self._put(local, self.layout.capacity - 1, part, self.values.new_zeros(1, width))
        for span in self.spans():
            local, rows = self._locate(span)
            for part in (VALUES, STATE):
                self._put(local, rows.start, part, source(span, part))
        self.values[-1] = source(range(1), VALUES)[0]  # padding must score like any other row

    def resident_ids(self) -> Tensor:
        """The id in each writable row, or -1, when nothing is parked."""
        ids = torch.full((self.layout.per_worker, self.layout.capacity), -1, dtype=torch.int32)
        for local, held in enumerate(map(self.layout.ids, self.holdings[self._group.rank])):
            ids[local, : len(held)] = torch.arange(held.start, held.stop)
        return ids.flatten()

    def hold(self, subround: Subround, upcoming: Subround | None) -> None:
        """Collective: bring the rows to where a subround has them, and start fetching the next."""
        self.settle()
        self._transit = self._hand_over(subround.round.holdings)
        # Rounds with no edges are skipped, so more may be due than this round moves.
        if (self.holdings != subround.round.holdings)[~subround.round.moving].any():
            self.settle()
        if self._cache:
            moving = np.flatnonzero(subround.round.moving[self._group.rank]).tolist()
            next_spans = self._spans(upcoming) if upcoming else []
            self._cache.hold(self._spans(subround), next_spans, moving)

    def advance(self) -> None:
        """Collective: send the next piece of the partitions that move behind the compute."""
        next(self._transit, None)

    def settle(self) -> None:
        """Collective: complete any hand-over."""
        for _ in self._transit:
            pass

    def close(self) -> None:
        if self._cache:
            self._cache.close()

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
            for piece, local in zip(sent, leaving, strict=True):
                torch.cat([self._get(local, rows, part) for part in (VALUES, STATE)], 1, out=piece)
            received = torch.empty_like(sent)
            wait = self._group.exchange(sent, to, received, sources)
            yield
            wait()
            for piece, local in zip(received, arriving, strict=True):
                for part, values in enumerate(piece.split(list(self.widths), 1)):
                    self._put(local, rows.start, part, values)

    def _peers(self, places: np.ndarray, here: np.ndarray, there: np.ndarray) -> tuple[list, list]:
        """Our local indexes, by who holds their partitions `there`; and a count for each rank."""
        partitions = here[self._group.rank, places]
        peers = np.argsort(there, axis=None)[partitions] // self.layout.per_worker
        order = np.lexsort((partitions, peers))
        return places[order].tolist(), np.bincount(peers, minlength=len(here)).tolist()

    def _spans(self, subround: Subround) -> list[RowSpan]:
        """What a subround has on the device: the pair, then the samples, which may wrap around."""
        pair = subround.round.pair
        runs = [whole(self.layout, local, slot) for slot, local in enumerate(pair)]
        held = subround.directory.entries[subround.round.holdings[self._group.rank]]
        for local, entry in enumerate(held):
            at, skip, length, size = entry[[BASE, SKIP, LENGTH, SIZE]].tolist()
            if local not in pair:
                first = range(skip, min(size, skip + length))
                rest = RowSpan(local, range(length - len(first)), at + len(first))
                runs += [run for run in (RowSpan(local, first, at), rest) if run.rows]
        return runs

    def _locate(self, span: range) -> tuple[int, range]:
        held = map(self.layout.ids, self.holdings[self._group.rank])
        local, ids = next((local, ids) for local, ids in enumerate(held) if span.start in ids)
        return local, range(span.start - ids.start, span.stop - ids.start)

    def _slot(self, local: int) -> RowSpan | None:
        if self._cache:
            return self._cache.slot_of(local)
        return whole(self.layout, local, local)

    def _get(self, local: int, rows: range, part: int) -> Tensor:
        if slot := self._slot(local):
            return slot.of(self._area[part])[rows.start : rows.stop]
        assert self._cache
        values = self.values.new_empty(len(rows), self.widths[part])
        self._cache.read(RowSpan(local, rows, 0), {part: values})
        return values

    def _put(self, local: int, start: int, part: int, values: Tensor) -> None:
        rows = range(start, start + len(values))
        if self._slot(local):
            self._get(local, rows, part).copy_(values)
        else:
            assert self._cache
            self._cache.write(RowSpan(local, rows, 0), {part: values.contiguous()})
