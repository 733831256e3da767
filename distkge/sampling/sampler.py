"""A worker's stream of batches, made on threads ahead of the step.

Everything is keyed by seed, epoch, window and step, so a run can resume at any block.
"""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, pairwise

import numpy as np
import torch

from distkge.data.dataset import Dataset
from distkge.options import TrainOptions
from distkge.parallel.directory import Directory, Subround, subrounds
from distkge.parallel.group import Group
from distkge.parallel.hubs import NO_HUBS, Hubs
from distkge.parallel.pinning import pinned
from distkge.parallel.schedule import Share, shares
from distkge.sampling import known
from distkge.sampling.batches import Batch, lay_out
from distkge.sampling.counter import new_key
from distkge.sampling.grouping import chunked, tiled
from distkge.sampling.negatives import NegativeSampler
from distkge.sampling.plan import SamplerPlan
from distkge.sampling.routing import route
from distkge.sampling.windows import Windows, weights_of
from distkge.support.ahead import ahead
from distkge.support.stopwatch import Stopwatch
from distkge.tables.messages import Requests
from distkge.tables.reader import cut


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
    keys: tuple[int, int, int]  # for negatives, the reconstruction loss and dropout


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
        """Collective."""
        self._options, self._plan, self._group = options, plan, group
        with group.sharing_errors():
            self.hubs = Hubs.of(dataset, plan.entities, group.rank)
            self._windows = Windows(dataset, self.hubs.ranks)
            self._known = known.known_edges(dataset) if known.is_needed(options) else None
        self._negatives = NegativeSampler(dataset, options, plan, group)
        self._relations = Directory.whole(plan.relations)
        self._ready: dict[tuple[int, int], Future[Window]] = {}  # by epoch and window
        self.stopwatch = Stopwatch()

    def blocks(
        self, epoch: int, window: int = 0, step: int = 0, goes_on: bool = False
    ) -> Generator[Block, None, None]:
        """Collective: an epoch's blocks, from a step of a window on.

        If the run `goes_on`, the next epoch's first window is read while this one's last trains.
        """
        depth, ready = self._plan.depth, self._ready.pop((epoch, window), None)

        def reads() -> Iterator[Callable[[], Window]]:
            for position in islice(self._positions(epoch), window, None):
                if ready and position.index == window:
                    yield partial(replace, ready.result(), position=position)
                else:
                    yield partial(self._load, epoch, position)
            if goes_on:
                first = next(self._positions(epoch + 1))
                self._ready = {(epoch + 1, 0): readers.submit(self._load, epoch + 1, first)}

        with ThreadPoolExecutor(depth) as readers, ThreadPoolExecutor(depth) as samplers:
            windows = ahead(reads(), readers, depth)
            yield from ahead(self._block_tasks(windows, step), samplers, depth)

    def _positions(self, epoch: int) -> Iterator[Position]:
        plan, windows = self._plan, self._plan.subround_windows
        every = subrounds(plan.entities, self._options.seed, epoch, plan.subrounds)
        for turn, (subround, upcoming) in enumerate(pairwise(chain(every, [None]))):
            assert subround
            for index in range(turn * windows, (turn + 1) * windows):
                yield Position(index, subround, upcoming)

    def _block_tasks(self, windows: Iterator[Window], step: int) -> Iterator[Callable[[], Block]]:
        for window in windows:
            # Every worker takes as many steps as the one with the most edges.
            total = self._group.max(-(-len(window.tiles) // self._plan.shape.capacity))
            for steps in cut(range(step, total), self._plan.block_steps):
                yield partial(self._sample, window, steps, total)
            step = 0

    def _load(self, epoch: int, position: Position) -> Window:
        options, plan, shape, rank = self._options, self._plan, self._plan.shape, self._group.rank
        random = np.random.default_rng([options.seed, epoch, position.index, 2 + rank])
        epoch_key = new_key(np.random.default_rng([options.seed, epoch, 1, 1]))
        # A round's windows take turns too.
        window, windows = position.index % plan.windows, plan.windows
        of_round = shares(plan.entities, self.hubs.count, position.subround.pair, rank)
        mine = [Share(x.bucket, x.turn * windows + window, x.turns * windows) for x in of_round]
        with self.stopwatch("reading"):
            edges = self._windows.load(mine, epoch_key, random)
            if options.weight_unit != 1:
                weights_of(edges)[:] = weights_of(edges) / np.float64(options.weight_unit)
            if self._known and options.frequency_weights and len(edges):
                weights_of(edges)[:] *= known.frequency_weights(
                    edges[:, :3], self._known, shape.relations
                )
            tiles = tiled(edges, shape.tile_size, random)
            if shape.own:
                tiles = chunked(tiles, self._negatives.groups, shape.tiles, random)
        return Window(position, tiles, (new_key(random), new_key(random), new_key(random)))

    def _sample(self, window: Window, steps: range, total: int) -> Block:
        plan, shape, position, rank = (
            self._plan,
            self._plan.shape,
            window.position,
            self._group.rank,
        )
        directory, (draw_key, cell_key, dropout_key) = position.subround.directory, window.keys
        with self.stopwatch("sampling"):
            entities, relations, weights = lay_out(window.tiles, steps, total, shape, cell_key)
            anchors, negatives = np.split(entities, [shape.chunk_size], -1)
            at_hand = [plan.entities.partition(rank, local) for local in position.subround.pair]
            among = at_hand if self._options.local_negatives else None
            self._negatives.draw(negatives, directory, among, draw_key, steps.start)
            log_weights, true = self._negatives.take_own(entities, relations), None
            if self._known and self._options.mask == "known":
                of_edges = relations[:, :, 0, : shape.tiles].repeat(shape.tile_size, -1)
                true = known.known_negatives(entities, of_edges, self._known, shape.relations)
            edges = np.count_nonzero(anchors[:, :, 0] >= 0, axis=(1, 2))
            relations = relations.reshape(len(steps), -1)
            if shape.with_all_relations:
                every = np.where(edges[:, None], np.arange(shape.relation_rows, dtype=np.int32), -1)
                relations = np.hstack([relations, every])
            who = rank, self._group.size
            entity_rows, for_entities = route(
                entities, directory, self.hubs, *who, plan.entity_inbox
            )
            rows, for_relations = route(
                relations, self._relations, NO_HUBS, *who, plan.relation_inbox
            )
            arrays = entities, entity_rows, relations, rows, weights, true, log_weights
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
