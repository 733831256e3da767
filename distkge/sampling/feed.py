"""How much the samplers read and make at a time. It is the same on every worker."""

import math
from dataclasses import dataclass

from distkge.parallel.schedule import Layout
from distkge.sampling.shape import Shape

# By device: the edges of a window, the edges of a block, and how many of each are made ahead.
SIZES = {"cpu": (1 << 20, 1 << 15, 1), "cuda": (1 << 21, 1 << 20, 6)}
BLOCK_BYTES = 1 << 25
VISITOR_USES = 8  # how often a row of a parked partition is drawn before another takes its place


@dataclass(frozen=True)
class Feed:
    shape: Shape
    entities: Layout
    relations: Layout
    visits: int  # in a round
    visit_windows: int
    block_steps: int
    block_bytes: int
    depth: int
    host_bytes: int  # about what the windows and blocks under way take

    @classmethod
    def of(cls, shape: Shape, entities: Layout, edges: int, known: bool, device: str) -> "Feed":
        window_edges, block_edges, depth = SIZES[device]
        round_edges, visits = edges / (entities.workers * entities.rounds), 1
        if entities.visitors and shape.draws:
            shown = entities.visitors * entities.places
            steps = max(1, VISITOR_USES * shown // shape.draws)
            visits = math.ceil(round_edges / (steps * shape.edges))
        visit_windows = math.ceil(round_edges / visits / window_edges)
        step_bytes = 12 * math.prod(shape.entity_ids) + 24 * shape.edges
        step_bytes += 2 * shape.edges * shape.negatives * known
        step_bytes += 12 * shape.relation_rows * shape.with_all_relations
        block_steps = max(1, min(block_edges // shape.edges, BLOCK_BYTES // step_bytes, 128))
        window_bytes = 24 * round_edges / (visits * visit_windows)
        block_bytes = min(block_steps, math.ceil(2 * round_edges / shape.edges)) * step_bytes
        host_bytes = (depth + 3) * int(window_bytes + block_bytes)
        relations = Layout(shape.relation_rows, entities.workers, 1)
        sizes = block_steps, block_bytes, depth, host_bytes
        return cls(shape, entities, relations, visits, visit_windows, *sizes)

    @property
    def windows(self) -> int:
        """In a round."""
        return self.visits * self.visit_windows

    @property
    def entity_inbox(self) -> range:
        return _inbox(self.entities, self.shape.draws)

    @property
    def relation_inbox(self) -> range:
        shape = self.shape
        used = shape.relation_rows if shape.with_all_relations else math.prod(shape.relation_ids)
        return _inbox(self.relations, used)


def _inbox(layout: Layout, used: int) -> range:
    """The rows of a worker's table for what a step fetches from the others."""
    return range(layout.rows, layout.rows + min(used, layout.count) * (layout.workers > 1))
