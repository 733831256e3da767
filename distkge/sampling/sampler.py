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

from distkge.ahead import ahead
from distkge.data.answers import Answers
from distkge.data.dataset import Dataset
from distkge.options import TrainOptions
from distkge.parallel.directory import Directory, Visit, visits
from distkge.parallel.group import Group
from distkge.parallel.pinning import pinned
from distkge.parallel.rows import cut
from distkge.parallel.server import Requests
from distkge.sampling.batches import Batch, lay_out
from distkge.sampling.counter import new_key
from distkge.sampling.feed import Feed
from distkge.sampling.known import KnownEdges, frequency_weights, known_negatives
from distkge.sampling.negatives import Negatives
from distkge.sampling.routing import route
from distkge.sampling.windows import Piece, Windows, tiled, weights_of
from distkge.stopwatch import Stopwatch


@dataclass(frozen=True)
class Stage:
    """The part of a window that is the same on every worker."""

    index: int  # in the epoch
    visit: Visit
    upcoming: Visit | None


@dataclass(frozen=True)
class Window:
    stage: Stage
    tiles: np.ndarray
    known: list[Answers]
    keys: tuple[int, int, int]  # for negatives, random cells and dropout


@dataclass(frozen=True)
class Block:
    """Consecutive steps of one window."""

    stage: Stage
    steps: range
    done: float  # the share of the epoch before it
    stride: float  # the share of the epoch in each step
    batches: Batch
    edges: np.ndarray  # the real ones of each step
    requests: tuple[Requests, Requests]  # for entities and for relations
    seed: int


class Sampler:
    def __init__(self, dataset: Dataset, options: TrainOptions, feed: Feed, group: Group) -> None:
        self._options, self._feed, self._group = options, feed, group
        self._windows = Windows(dataset)
        self._negatives = Negatives(dataset, options.degree_negatives, options.negative_pool)
        self._known = KnownEdges(dataset, feed.entities)
        self._relations = Directory.fixed(feed.relations, feed.relations.home())
        self.stopwatch = Stopwatch()

    def blocks(self, epoch: int, window: int = 0, step: int = 0) -> Generator[Block, None, None]:
        """Collective: an epoch's blocks, from a step of a window on."""
        depth = self._feed.depth
        with ThreadPoolExecutor(depth) as readers, ThreadPoolExecutor(depth) as samplers:
            windows = ahead(islice(self._window_tasks(epoch), window, None), readers, depth)
            yield from ahead(self._block_tasks(windows, step), samplers, depth)

    def stages(self, epoch: int) -> Iterator[Stage]:
        feed, windows = self._feed, self._feed.visit_windows
        every = visits(feed.entities, self._options.seed, epoch, feed.visits)
        for turn, (visit, upcoming) in enumerate(pairwise(chain(every, [None]))):
            assert visit
            for index in range(turn * windows, (turn + 1) * windows):
                yield Stage(index, visit, upcoming)

    def _window_tasks(self, epoch: int) -> Iterator[Callable[[], Window]]:
        feed, rank = self._feed, self._group.rank
        for stage in self.stages(epoch):
            random = np.random.default_rng([self._options.seed, epoch, stage.index, 2 + rank])
            if stage.index % feed.windows == 0:
                buckets = stage.visit.round.buckets(rank, feed.entities)
                dealt = self._windows.deal(buckets, feed.windows, random)
            yield partial(self._load, stage, dealt[stage.index % feed.windows], random)

    def _block_tasks(self, windows: Iterator[Window], step: int) -> Iterator[Callable[[], Block]]:
        for window in windows:
            # Every worker takes as many steps as the one with the most edges.
            total = self._group.max(-(-len(window.tiles) // self._feed.shape.capacity))
            for steps in cut(range(step, total), self._feed.block_steps):
                yield partial(self._sample, window, steps, total)
            step = 0

    def _load(self, stage: Stage, pieces: list[Piece], random: np.random.Generator) -> Window:
        options, shape, known = self._options, self._feed.shape, []
        with self.stopwatch("reading"):
            edges = self._windows.load(pieces, random)
            if options.weight_unit != 1:
                weights_of(edges)[:] = weights_of(edges) / np.float64(options.weight_unit)
            if options.mask == "known" or options.frequency_weights:
                known = list(map(self._known.index, stage.visit.round.partitions(self._group.rank)))
            if options.frequency_weights and len(edges):
                weights_of(edges)[:] *= frequency_weights(edges[:, :3], known, shape.relations)
            tiles = tiled(edges, shape.tile_size, random)
        keys = new_key(random), new_key(random), new_key(random)
        return Window(stage, tiles, known, keys)

    def _sample(self, window: Window, steps: range, total: int) -> Block:
        feed, shape, stage, rank = self._feed, self._feed.shape, window.stage, self._group.rank
        round_, directory = stage.visit.round, stage.visit.directory
        with self.stopwatch("sampling"):
            entities, relations, weights = lay_out(
                window.tiles, steps, total, shape, window.keys[1]
            )
            anchors, negatives = np.split(entities, [shape.chunk_size], -1)
            among = round_.partitions(rank) if self._options.local_negatives else None
            self._negatives.draw(negatives, directory, among, window.keys[0], steps.start)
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
            entity_rows, for_entities = route(entities, directory, *place, feed.entity_inbox)
            rows, for_relations = route(relations, self._relations, *place, feed.relation_inbox)
            log_weights = self._negatives.log_weights(negatives)
            arrays = entities, entity_rows, relations, rows, weights, known, log_weights
            batches = Batch(*map(self._tensor, arrays))  # type: ignore[arg-type]
        stride = 1 / (feed.windows * feed.entities.rounds * total)
        done, seed = (stage.index * total + steps.start) * stride, window.keys[2] ^ steps.start
        requests = for_entities, for_relations
        return Block(stage, steps, done, stride, batches, edges, requests, seed)

    def _tensor(self, array: np.ndarray | None) -> torch.Tensor | None:
        if array is None:
            return None
        values, device = torch.from_numpy(array), self._group.device
        return pinned(values, device) if device.type == "cuda" else values
