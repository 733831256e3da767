"""The step of a built-in model, with any sampled loss, as one CPU kernel.

Eager torch spends half of such a step on passes over memory. `AutogradStep` is its twin.
"""

import math
from functools import partial
from itertools import permutations, starmap
from typing import cast

import numpy as np
import torch
from torch import Tensor

from distkge.kernels import cpu
from distkge.kernels.cpu import bfloat16
from distkge.kernels.cpu.chunk import GIVEN, PRODUCT, SUM, contrast
from distkge.kernels.cpu.comparators import CODES
from distkge.kernels.cpu.fused import fused_step
from distkge.kernels.cpu.losses import MARGIN, SIGMOID, SOFTMAX
from distkge.kernels.cpu.projections import DYNAMIC, HYPERPLANE, MATRIX
from distkge.kernels.cpu.simd import LANES
from distkge.kernels.cpu.threads import launch
from distkge.kernels.cpu.tiles import contrast_tiles
from distkge.kernels.reference import SparseGradient
from distkge.models import (
    RESCAL,
    Comparator,
    ComplEx,
    DistMult,
    RotatE,
    TransD,
    TransE,
    TransH,
    TransR,
)
from distkge.models.losses import COLDEST, MASKED
from distkge.sampling.batches import Batch
from distkge.sampling.shape import BatchShape
from distkge.support.declare import flag
from distkge.tables.memory import zeros
from distkge.training.steps.base import Footprint, Gradients, Step
from distkge.training.task import Task

QUERIES: dict[type, int] = {
    ComplEx: PRODUCT,
    DistMult: PRODUCT,
    RotatE: PRODUCT,
    TransE: SUM,
    RESCAL: GIVEN,
}
PROJECTIONS: dict[type, int] = {TransH: HYPERPLANE, TransD: DYNAMIC, TransR: MATRIX}
QUERIES |= dict.fromkeys(PROJECTIONS, SUM)
LEAST_NARROWED = 1 << 20  # multiplications in a chunk's product, that repay rounding its operands
LEAST_SLICE, SLICE_COST = 64, 32  # in edges. Each slice gathers and updates all the negatives.
MOST_SCORES = 1 << 21  # of a chunk
KEEPS = 1 << 14  # a row drops out by a random stretch of so many fixed factors
# Options that the kernel takes at any value, or that act outside a step. Any other must be off.
ANY_VALUE = """model distance dim reciprocal init_scale loss margin temperature negative_weight
    correction regularizer regularization dropout weight_unit frequency_weights negatives chunk_size
    tile_size mask own_negatives anchor_negative degree_negatives negative_pool local_negatives
    epochs batch_size optimizer lr relation_lr lr_decay delay wire seed eval_every valid_triples
    patience init_from freeze keep_entities""".split()  # noqa: SIM905


class FusedStep(Step):
    name = "fused"

    def __post_init__(self) -> None:
        task, model, options = self.task, self.task.model, self.task.options
        shape, self._slices = _shape(task), _slices(task)
        chunks, m, n, threads = shape.chunks, shape.chunk_size, shape.negatives, _threads(task)
        anchor = -task.shift if options.loss == "softmax" else math.log(n / task.entities)
        (kind, *numbers), weight = _losses(task)[options.loss], np.float32(options.regularization)
        query = QUERIES[type(model)]
        self._settings = (
            (model.is_complex, query, CODES[model.comparator], np.float32(model.margin)),
            (kind, *map(np.float32, numbers)),
            (options.regularizer == "n3", weight, weight * (not model.has_angles)),
        )
        self._others = (
            np.float32(anchor if options.anchor_negative else MASKED),
            shape.own,
            contrast(),
            contrast_tiles() if model.is_tiled() else 0,
            PROJECTIONS.get(type(model), 0),
            model.query_width,
        )
        make = partial(zeros, like=self.tables["entities"].values)
        self._tiled = make(threads, _tiled_floats(task))
        self._narrowed = make(threads, _narrowed_floats(task))
        self._uniform = make(chunks, 2, n)
        self._unknown = torch.empty(chunks, 2, 0, 0, dtype=torch.bool)
        columns = (n + 1 + -(n + 1) % LANES) | 16  # an odd number of cache lines spares its sets
        self._scratch = make(threads, 5 * m + 3 * n, model.dim), *make(2, threads, m, columns)
        self._losses = torch.empty(chunks, dtype=torch.float64)
        sizes = (*shape.entity_ids, model.dim), (chunks, 2, shape.tiles, _relation_width(task))
        self._rows = tuple(torch.empty(size[:-1], dtype=torch.int32) for size in sizes)
        self._gradients = tuple(make(*size) for size in sizes)
        kept = torch.from_numpy(
            np.random.default_rng(0).permutation(KEEPS) >= options.dropout * KEEPS
        )
        self._keeps = (kept / kept.float().mean()).float().repeat(2 + model.dim // KEEPS)
        dropped = (m + n + m * (not model.has_angles)) * bool(options.dropout)
        self._starts = torch.empty(chunks, 2, dropped, dtype=torch.int32)

    def __call__(self, batch: Batch) -> Gradients:
        batch = batch.sliced(self._slices)
        relations, at = self.tables["relations"].values, batch.views(of_rows=True)["relations"][1]
        if has_angles := self.task.model.has_angles:  # the kernel multiplies by rotations
            used, places = at.unique(return_inverse=True)
            relations, at = cast(RotatE, self.task.model).rotations(relations[used]), places.int()
        for rows in self._rows:
            rows.fill_(-1)
        indexes = batch.entity_ids, batch.entity_rows, at, self._starts.random_(KEEPS), *self._rows
        tables = self.tables["entities"].values, relations, self._keeps
        logs = self._uniform if batch.log_weights is None else batch.log_weights
        inputs = indexes, batch.weights, logs, self._unknown if batch.known is None else batch.known
        outputs = self._losses.zero_(), self._gradients
        scratch = self._scratch, self._narrowed, self._tiled
        launch(fused_step, self._settings, self._others, *tables, *inputs, *scratch, *outputs)
        by_entity, by_relation = (
            [(x.flatten(), y.flatten(0, 2))]
            for x, y in zip(self._rows, self._gradients, strict=True)
        )
        if has_angles:
            by_relation = [(used, _by_angles(relations, by_relation))]
        return self._losses.sum(), {"entities": by_entity, "relations": by_relation}

    @staticmethod
    def obstacle(task: Task) -> str:
        options, shape, is_tiled = task.options, task.shape, task.model.is_tiled()
        # RESCAL's DURA is the L2 penalty of its entities and queries.
        penalties = ("dura",) * (type(task.model) is RESCAL) if is_tiled else ("n3", "l2")
        others = {k: v for k, v in vars(options).items() if k not in ANY_VALUE}
        obstacles = {
            "--plain": task.kernels is not cpu,
            "this model": type(task.model) not in QUERIES,
            f"--loss {options.loss}": options.loss not in _losses(task),
            **{f"{flag(k)} {v}": v for k, v in others.items()},
            f"--tile-size {options.tile_size}": options.tile_size > 1 and not is_tiled,
            f"--dropout {options.dropout}": options.dropout and is_tiled,
            f"--regularizer {options.regularizer}": options.regularization
            and options.regularizer not in penalties,
            "so many negatives": not 0 < shape.negatives * shape.chunk_size <= MOST_SCORES,
        }
        return next(filter(obstacles.get, obstacles), "")

    @staticmethod
    def footprint(task: Task, workspace: int, resident: int) -> Footprint:
        shape = _shape(task)
        (chunks, _, rows), m, dim = shape.entity_ids, shape.chunk_size, task.model.dim
        relations = shape.tiles * (1 + 3 * task.model.has_angles) * (_relation_width(task) + 8)
        gradients = 2 * chunks * (rows * (dim + 8) + relations)
        scratch = rows * (5 * dim + 2 * m + 160) + _tiled_floats(task) + _narrowed_floats(task)
        return Footprint(task.shape.chunks, 0, 4 * (gradients + _threads(task) * scratch))

    @staticmethod
    def detail(task: Task) -> str:
        return " in bfloat16" if _narrowed_floats(task) else " in float32"


def _narrowed_floats(task: Task) -> int:
    """The room for one thread's operands in bfloat16; 0 where products are in float32."""
    model, shape, n = task.model, _shape(task), task.shape.negatives
    if task.products == "float32" or model.comparator not in (Comparator.DOT, Comparator.L2):
        return 0
    size = (shape.tile_size if model.transforms else shape.chunk_size) * n * model.dim
    is_worth = task.products == "bfloat16" or (size >= LEAST_NARROWED and bfloat16.is_faster())
    return is_worth * max(
        starmap(bfloat16.room_for, permutations((shape.chunk_size, n, model.dim)))
    )


def _tiled_floats(task: Task) -> int:
    rows = 11 * _shape(task).chunk_size + 4 * task.shape.negatives
    return task.model.transforms * rows * task.model.dim


def _relation_width(task: Task) -> int:
    """As the kernel sees it, which takes rotations for angles."""
    return task.model.dim if task.model.has_angles else task.model.relation_width


def _threads(task: Task) -> int:
    return min(torch.get_num_threads(), _shape(task).chunks)


def _shape(task: Task) -> BatchShape:
    return task.shape.sliced(_slices(task))


def _slices(task: Task) -> int:
    """Of each chunk, for the quickest step: a batch may have fewer chunks than threads."""
    shape, threads = task.shape, torch.get_num_threads()

    def duration(slices: int) -> int:
        cut = shape.sliced(slices)
        return -(-cut.chunks // threads) * (cut.chunk_size + SLICE_COST)

    most = min(threads, shape.tiles, shape.chunk_size // LEAST_SLICE)
    return min(range(1, max(1, most) + 1), key=duration)


def _losses(task: Task) -> dict[str, tuple[int, float, float]]:
    options = task.options
    return {
        "softmax": (SOFTMAX, task.shift if task.shape.negatives else 0, 1),
        "logistic": (SIGMOID, COLDEST, options.negative_weight),
        "self-adversarial": (SIGMOID, max(options.temperature, COLDEST), 1),
        "margin": (MARGIN, options.margin, 1),
    }


def _by_angles(rotations: Tensor, parts: SparseGradient) -> Tensor:
    """Each rotation's gradient by its angles, from those by its cosines and sines."""
    sums = torch.zeros_like(rotations)
    cpu.add_rows(0, sums.view(-1), sums.shape[1] * torch.arange(len(sums)), parts)
    (cosines, sines), (by_cosines, by_sines) = rotations.chunk(2, 1), sums.chunk(2, 1)
    return by_sines * cosines - by_cosines * sines
