"""The values that a table starts from: fresh, or from a snapshot."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distkge.parallel.devices import seed_torch
from distkge.store.shards import SavedTable
from distkge.support.storage import Location
from distkge.tables.reader import overlap
from distkge.tables.table import STATE
from distkge.training.trainer import Source, Trainer

BLOCK_FLOATS = 1 << 20


def fresh(trainer: Trainer) -> dict[str, Source]:
    return {name: _fresh(number, name, trainer) for number, name in enumerate(trainer.tables)}


def _fresh(number: int, name: str, trainer: Trainer) -> Source:
    """Fixed blocks of ids have seeds of their own, so the values do not depend on the workers."""
    table, options, device = trainer.tables[name], trainer.options, trainer.group.device
    size = max(1, min(table.count, BLOCK_FLOATS // table.width))

    @lru_cache(1)
    def block(index: int) -> Tensor:
        random = np.random.default_rng([options.seed, number, index, 0])
        seed_torch(int(random.integers(1 << 63)), device)
        values = table.values.new_empty(size, table.width)
        table.spec.init(values, options.init_scale)
        return values

    def source(span: range, part: int) -> Tensor:
        if part == STATE:
            return table.state.new_zeros(len(span), table.widths[STATE])
        pieces = []
        for index in range(span.start // size, -(-span.stop // size)):
            start = index * size
            common = overlap(span, range(start, start + size))
            pieces.append(block(index)[common.start - start : common.stop - start])
        return torch.cat(pieces)

    return source


def saved(run: Location, snapshot: dict[str, Any], trainer: Trainer) -> dict[str, Source]:
    def source(name: str) -> Source:
        tables = [snapshot["tables"].get(part) for part in (name, f"{name}.state")]
        parts = [table and SavedTable(run, table, trainer.group) for table in tables]
        return lambda span, part: (
            parts[part].read(span)
            if parts[part]
            else torch.empty(len(span), 0, dtype=torch.float32)
        )

    return {name: source(name) for name in trainer.tables}
