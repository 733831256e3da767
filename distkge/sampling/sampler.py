"""A worker's stream of batches, made on threads ahead of the step.

Everything is keyed by seed, epoch, window and step, so a run can resume at any block.
"""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, pairwise

import numpy as np
import torch

from distkge.data.answers import Answers
from distkge.data.dataset import Dataset
from distkge.options import TrainOptions
from distkge.parallel.directory import Directory, Subround, subrounds
from distkge.parallel.group import Group
from distkge.parallel.pinning import pinned
from distkge.sampling.batches import Batch, lay_out
from distkge.sampling.counter import new_key
from distkge.sampling.known import KnownEdges, frequency_weights, known_negatives
from distkge.sampling.negatives import NegativeSampler
from distkge.sampling.plan import SamplerPlan
from distkge.sampling.routing import route
from distkge.sampling.windows import CellSlice, Windows, tiled, weights_of
from distkge.support.ahead import ahead
from distkge.support.stopwatch import Stopwatch
from distkge.tables.reader import cut
from distkge.tables.server import Requests


@dataclass(frozen=True)
class Position:
    """Where a window lies in the schedule, which is the same on every worker."""

    index: int  # in the epoch
    subround: Subround
    upcoming: Subround | None


@dataclass(frozen=True)
class Window:
    position: Position
    tiles: np.ndarray
    known: list[Answers]
    keys: tuple[int, int, int]  # for negatives, random cells and dropout


@dataclass(frozen=True)
class Block:
    """Consecutive steps of one window."""

    position: Position
    steps: range
    done: float  # the share of the epoch before it
    stride: float  # the share of the epoch in each step
    batches: Batch
    edges: np.ndarray  # the real ones of each step
    requests: dict[str, Requests]  # by table
    seed: int


class Sampler:
    def __init__(
        self, dataset: Dataset, options: TrainOptions, plan: SamplerPlan, group: Group
    ) -> None:
        self._options, self._plan, self._group = options, plan, group
        self._windows = Windows(dataset)
        self._negatives = NegativeSampler(dataset, options.degree_negatives, options.negative_pool)
        self._known = KnownEdges(dataset, plan.entities)
        self._relations = Directory.fixed(plan.relations, plan.relations.home())
        self.stopwatch = Stopwatch()

    def blocks(self, epoch: int, window: int = 0, step: int = 0) -> Generator[Block, None, None]:
        """Collective: an epoch's blocks, from a step of a window on."""
        depth = self._plan.depth
        with ThreadPoolExecutor(depth) as readers, ThreadPoolExecutor(depth) as samplers:
            windows = ahead(islice(self._window_tasks(epoch), window, None), readers, depth)
            yield from ahead(self._block_tasks(windows, step), samplers, depth)

    def positions(self, epoch: int) -> Iterator[Position]:
        plan, windows = self._plan, self._plan.subround_windows
        every = subrounds(plan.entities, self._options.seed, epoch, plan.subrounds)
        for turn, (subround, upcoming) in enumerate(pairwise(chain(every, [None]))):
            assert subround
            for index in range(turn * windows, (turn + 1) * windows):
                yield Position(index, subround, upcoming)

    def _window_tasks(self, epoch: int) -> Iterator[Callable[[], Window]]:
        plan, rank = self._plan, self._group.rank
        for position in self.positions(epoch):
            random = np.random.default_rng([self._options.seed, epoch, position.index, 2 + rank])
            if position.index % plan.windows == 0:
                buckets = position.subround.round.buckets(rank, plan.entities)
                dealt = self._windows.deal(buckets, plan.windows, random)
            yield partial(self._load, position, dealt[position.index % plan.windows], random)

    def _block_tasks(self, windows: Iterator[Window], step: int) -> Iterator[Callable[[], Block]]:
        for window in windows:
            # Every worker takes as many steps as the one with the most edges.
            total = self._group.max(-(-len(window.tiles) // self._plan.shape.capacity))
            for steps in cut(range(step, total), self._plan.block_steps):
                yield partial(self._sample, window, steps, total)
            step = 0

    def _load(
        self, position: Position, pieces: list[CellSlice], random: np.random.Generator
    ) -> Window:
        options, shape, rank, known = self._options, self._plan.shape, self._group.rank, []
        with self.stopwatch("reading"):
            edges = self._windows.load(pieces, random)
            if options.weight_unit != 1:
                weights_of(edges)[:] = weights_of(edges) / np.float64(options.weight_unit)
            if options.mask == "known" or options.frequency_weights:
                known = [*map(self._known.index, position.subround.round.partitions(rank))]
            if options.frequency_weights and len(edges):
                weights_of(edges)[:] *= frequency_weights(edges[:, :3], known, shape.relations)
            tiles = tiled(edges, shape.tile_size, random)
        keys = new_key(random), new_key(random), new_key(random)
        return Window(position, tiles, known, keys)

    def _sample(self, window: Window, steps: range, total: int) -> Block:
        plan, shape, position, rank = (
            self._plan,
            self._plan.shape,
            window.position,
            self._group.rank,
        )
        round_, directory = position.subround.round, position.subround.directory
        draw_key, cell_key, dropout_key = window.keys
        with self.stopwatch("sampling"):
            entities, relations, weights = lay_out(window.tiles, steps, total, shape, cell_key)
            anchors, negatives = np.split(entities, [shape.chunk_size], -1)
            among = round_.partitions(rank) if self._options.local_negatives else None
            self._negatives.draw(negatives, directory, among, draw_key, steps.start)
            known = None
            if self._options.mask == "known":
                of_edges = relations[:, :, 0, : shape.tiles].repeat(shape.tile_size, -1)
                known = known_negatives(entities, of_edges, window.known, shape.relations)
            edges = np.count_nonzero(anchors[:, :, 0] >= 0, axis=(1, 2))
            relations = relations.reshape(len(steps), -1)
            if shape.with_all_relations:
                every = np.where(edges[:, None], np.arange(shape.relation_rows, dtype=np.int32), -1)
                relations = np.hstack([relations, every])
            place = rank, self._group.size
            entity_rows, for_entities = route(entities, directory, *place, plan.entity_inbox)
            rows, for_relations = route(relations, self._relations, *place, plan.relation_inbox)
            log_weights = self._negatives.log_weights(negatives)
            arrays = entities, entity_rows, relations, rows, weights, known, log_weights
            batches = Batch(shape, *map(self._tensor, arrays))  # type: ignore[arg-type]
        stride = 1 / (plan.windows * plan.entities.rounds * total)
        done, seed = (position.index * total + steps.start) * stride, dropout_key ^ steps.start
        requests = {"entities": for_entities, "relations": for_relations}
        return Block(position, steps, done, stride, batches, edges, requests, seed)

    def _tensor(self, array: np.ndarray | None) -> torch.Tensor | None:
        if array is None:
            return None
        values, device = torch.from_numpy(array), self._group.device
        return pinned(values, device) if device.type == "cuda" else values
