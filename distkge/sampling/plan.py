"""How much the samplers read and make at a time. It is the same on every worker."""

import math
from dataclasses import dataclass

from distkge.options import TrainOptions
from distkge.parallel import hubs
from distkge.parallel.schedule import Partitioning
from distkge.sampling import known
from distkge.sampling.counts import slots_for
from distkge.sampling.shape import BatchShape
from distkge.sampling.windows import CACHED_EDGES

# The edges of a window, the edges of a block, and how many of each are made ahead.
HOST_SIZES, CARD_SIZES = (1 << 20, 1 << 15, 1), (1 << 21, 1 << 20, 6)
BLOCK_BYTES = 1 << 25
SHARED_STEPS = 32  # of a block on several workers, whose first and last exchanges cannot be hidden
SAMPLE_USES = 8  # how often a row of a parked partition is drawn before another takes its place


@dataclass(frozen=True)
class SamplerPlan:
    shape: BatchShape
    entities: Partitioning
    relations: Partitioning
    subrounds: int  # in a round
    subround_windows: int
    window_edges: float  # of a worker, on average
    block_steps: int
    block_bytes: int
    depth: int
    host_bytes: int  # about what the samplers take

    @classmethod
    def of(
        cls,
        shape: BatchShape,
        entities: Partitioning,
        edges: int,
        options: TrainOptions,
        is_cpu: bool,
    ) -> "SamplerPlan":
        most_in_window, block_edges, depth = HOST_SIZES if is_cpu else CARD_SIZES
        round_edges, subrounds = edges / (entities.workers * entities.rounds), 1
        if entities.sample and shape.draws:
            shown = entities.sample * entities.per_worker
            steps = max(1, SAMPLE_USES * shown // shape.draws)
            subrounds = math.ceil(round_edges / (steps * shape.edges))
        windows = math.ceil(round_edges / subrounds / most_in_window)
        window_edges = round_edges / (subrounds * windows)

        step_bytes = 14 * math.prod(shape.entity_ids) + 24 * shape.edges
        step_bytes += 2 * shape.edges * shape.negatives * (options.mask == "known")
        step_bytes += 12 * shape.relation_rows * shape.with_all_relations
        wanted = max(block_edges // shape.edges, SHARED_STEPS * (entities.workers > 1))
        block_steps = max(1, min(wanted, BLOCK_BYTES // step_bytes, 128))
        block_bytes = min(block_steps, math.ceil(2 * window_edges / shape.edges)) * step_bytes

        host_bytes = (depth + 3) * int(24 * window_edges + block_bytes) + hubs.host_bytes(entities)
        host_bytes += 12 * edges * (edges <= CACHED_EDGES) + 4 * slots_for(edges) * bool(shape.own)
        host_bytes += known.BYTES_PER_EDGE * edges * known.is_needed(options)
        host_bytes += 24 * entities.count * bool(options.degree_negatives)
        relations = Partitioning(shape.relation_rows, entities.workers, 1)
        sizes = window_edges, block_steps, block_bytes, depth, host_bytes
        return cls(shape, entities, relations, subrounds, windows, *sizes)

    @property
    def windows(self) -> int:
        """In a round."""
        return self.subrounds * self.subround_windows

    @property
    def entity_inbox(self) -> range:
        """An edge between two hubs may need both of its ends."""
        return _inbox(self.entities, self.shape.draws + 2 * self.shape.edges)

    @property
    def relation_inbox(self) -> range:
        shape = self.shape
        used = shape.relation_rows if shape.with_all_relations else math.prod(shape.relation_ids)
        return _inbox(self.relations, used)


def _inbox(layout: Partitioning, used: int) -> range:
    """The rows of a worker's table for what a step fetches from the others."""
    return range(layout.rows, layout.rows + min(used, layout.count) * (layout.workers > 1))
