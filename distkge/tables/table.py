"""A worker's partitions of a table, with their optimizer state. Each row has one writable copy."""

from collections.abc import Callable
from itertools import product

import numpy as np
import torch
from torch import Tensor

from distkge.kernels.reference import SparseGradient
from distkge.parallel.directory import BASE, LENGTH, SIZE, SKIP, Subround
from distkge.parallel.group import Group
from distkge.parallel.hubs import NONE
from distkge.tables.cache import DeviceCache, whole
from distkge.tables.memory import zeros
from distkge.tables.parking import Parking, RowSpan
from distkge.tables.reader import cut
from distkge.tables.spec import TableSpec

VALUES, STATE = 0, 1  # the two parts of a row


class Table:
    """A worker's part of a table. Its partitions are numbered from 0 by a `local` index.

    `values` is [rows on the device + inbox + 1, width]. The inbox takes the rows that the parameter
    server fetches, and the last row stands in for padding. Only the first rows have `state`.

    With `parking`, the `hubs` (sorted ids) have rows of their own, and those are the true ones.
    """

    def __init__(
        self, spec: TableSpec, group: Group, parking: Parking | None = None, hubs: np.ndarray = NONE
    ) -> None:
        self.spec, self.layout, self.widths = spec, spec.layout, spec.widths
        self.count, self.width = spec.layout.count, spec.width
        kind = torch.empty(0, dtype=spec.dtype, device=group.device)
        self.values = zeros(spec.inbox.stop + 1, spec.width, like=kind)
        self.state = zeros(spec.layout.rows, spec.widths[STATE], like=kind)
        self._frozen: tuple[Tensor, Tensor] | None = None  # by id, and by row in the last step
        self._rank, self._held, self._hubs = group.rank, spec.layout.held(group.rank), hubs
        self._area = {VALUES: self.values, STATE: self.state}
        self._cache = parking and DeviceCache(spec.layout, self._area, parking)

    def spans(self) -> list[range]:
        """The ids that this worker holds, in pieces small enough to read at once."""
        return [span for ids in self._held for span in cut(ids, self.spec.piece)]

    def read(self, span: range, part: int = VALUES) -> Tensor:
        """The values or the state of one of the `spans`."""
        values = self._get(*self._locate(span), part)
        among, rows = self._hubs_of(span, part)
        if len(among):
            values[among] = rows
        return values

    def peek(self, span: range, places: np.ndarray) -> Tensor:
        return self.read(span)[torch.from_numpy(places)]

    def fill(self, source: Callable[[range, int], Tensor]) -> None:
        """Take each span's two parts from `source`."""
        for local in range(self.layout.slots, self.layout.per_worker):  # a short one's last row
            for part, width in enumerate(self.widths):
                self._put(local, self.layout.capacity - 1, part, self.values.new_zeros(1, width))
        for span, part in product(self.spans(), (VALUES, STATE)):
            (local, rows), values = self._locate(span), source(span, part)
            self._put(local, rows.start, part, values)
            among, hub_rows = self._hubs_of(span, part)
            hub_rows.copy_(values[among])

    def freeze(self, frozen: np.ndarray) -> None:
        """bool [count]: the ids whose rows must not change. Their optimizer state must be zero."""
        by_id = torch.from_numpy(frozen).to(self.values.device)
        by_row = by_id.new_zeros(len(self.values))
        if not self._cache:  # a softmax over all entities uses rows that no batch lists
            by_row[: self.layout.rows] = by_id[self.resident_ids()]
        self._frozen = by_id, by_row

    def unfrozen(self, parts: SparseGradient, ids: Tensor, rows: Tensor) -> SparseGradient:
        """A step's gradients, with row -1 for the frozen. The step had these ids in these rows."""
        if not self._frozen:
            return parts
        by_id, by_row = self._frozen
        by_row[rows] = by_id[ids]
        return [(at.masked_fill(by_row[at], -1), gradients) for at, gradients in parts]

    def resident_ids(self) -> Tensor:
        """The id in each writable row, or -1, when nothing is parked."""
        ids = torch.full((self.layout.per_worker, self.layout.capacity), -1, dtype=torch.int32)
        for local, held in enumerate(self._held):
            ids[local, : len(held)] = torch.arange(held.start, held.stop)
        return ids.flatten().to(self.values.device)

    def hold(self, subround: Subround, upcoming: Subround | None) -> None:
        """Bring a subround's rows to the device, and start to fetch those of the next."""
        if self._cache:
            self._cache.hold(self._spans(subround), self._spans(upcoming) if upcoming else [])

    def close(self) -> None:
        if self._cache:
            self._cache.close()

    def _hubs_of(self, span: range, part: int) -> tuple[Tensor, Tensor]:
        """Where in the span its hubs are, and a view of their rows."""
        first, last = np.searchsorted(self._hubs, [span.start, span.stop])
        among = torch.from_numpy(self._hubs[first:last] - span.start)
        return among, self._area[part][self.layout.first_hub :][first:last]

    def _spans(self, subround: Subround) -> list[RowSpan]:
        """What a subround has on the device: the pair, then the samples, which may wrap around."""
        spans = [whole(self.layout, local, slot) for slot, local in enumerate(subround.pair)]
        for local, entry in enumerate(
            subround.directory.entries[self._rank :: self.layout.workers]
        ):
            at, skip, length, size = entry[[BASE, SKIP, LENGTH, SIZE]].tolist()
            if local not in subround.pair:
                first = range(skip, min(size, skip + length))
                rest = RowSpan(local, range(length - len(first)), at + len(first))
                spans += [span for span in (RowSpan(local, first, at), rest) if span.rows]
        return spans

    def _locate(self, span: range) -> tuple[int, range]:
        local = self.layout.partition_of(span.start) // self.layout.workers
        start = self._held[local].start
        return local, range(span.start - start, span.stop - start)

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
