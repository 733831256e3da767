"""The step of ComplEx and DistMult with the sampled softmax, as one CPU kernel.

Eager torch spends half of this step on passes over memory. `AutogradStep` is its twin.
"""

from functools import partial

import torch

from distkge.kernels import cpu
from distkge.kernels.cpu.fused import product_softmax
from distkge.kernels.cpu.threads import launch
from distkge.models import ComplEx, DistMult
from distkge.sampling.batches import Batch
from distkge.support.declare import flag
from distkge.tables.memory import zeros
from distkge.training.steps.base import Footprint, Gradients, Step
from distkge.training.task import Task

MOST_SCORES = 1 << 21  # of a chunk
# Options that the kernel takes at any value, or that act outside a step. Any other must be off.
ANY_VALUE = """model dim reciprocal init_scale margin temperature negative_weight correction seed
    regularizer regularization weight_unit frequency_weights negatives chunk_size negative_pool
    local_negatives epochs batch_size optimizer lr relation_lr lr_decay delay wire eval_every
    patience valid_triples init_from freeze keep_entities
    own_negatives anchor_negative degree_negatives""".split()  # noqa: SIM905
ONE_VALUE = {"loss": "softmax", "mask": "target", "tile_size": 1}


class FusedStep(Step):
    name = "fused"

    def __post_init__(self) -> None:
        model, options, shape = self.task.model, self.task.options, self.task.shape
        self._tables = self.tables["entities"].values, self.tables["relations"].values
        self._settings = (
            shape.own,
            options.anchor_negative,
            model.is_complex,
            self.task.shift,
            options.regularization,
        )
        make = partial(zeros, like=self._tables[0])
        self._uniform = make(shape.chunks, 2, shape.negatives)
        self._scratch = make(
            torch.get_num_threads(), 5 * shape.chunk_size + shape.negatives, model.dim
        )
        self._losses = torch.empty(shape.chunks, dtype=torch.float64)
        sizes = shape.entity_ids, (shape.chunks, 2, shape.chunk_size)
        self._rows = tuple(torch.empty(size, dtype=torch.int32) for size in sizes)
        self._gradients = tuple(make(*size, model.dim) for size in sizes)

    def __call__(self, batch: Batch) -> Gradients:
        relations = batch.views(of_rows=True)["relations"][1]
        indexes = batch.entity_ids, batch.entity_rows, relations, *self._rows
        logs = self._uniform if batch.log_weights is None else batch.log_weights
        inputs = self._tables, indexes, batch.weights, logs, *self._settings
        launch(product_softmax, *inputs, self._scratch, self._losses, self._gradients)
        found = zip(("entities", "relations"), self._rows, self._gradients, strict=True)
        return self._losses.sum(), {name: [(x.flatten(), y.flatten(0, 2))] for name, x, y in found}

    @staticmethod
    def obstacle(task: Task) -> str:
        options, shape = task.options, task.shape
        obstacles = {
            "--plain": task.kernels is not cpu,
            "this model": type(task.model) not in (ComplEx, DistMult),
            **{
                f"{flag(name)} {value}": value and value != ONE_VALUE.get(name)
                for name, value in vars(options).items()
                if name not in ANY_VALUE
            },
            f"--regularizer {options.regularizer}": options.regularization
            and options.regularizer != "n3",
            "so many negatives": not 0 < shape.negatives * shape.chunk_size <= MOST_SCORES,
            "too few chunks for the threads": torch.get_num_threads() > 4 * shape.chunks,
        }
        return next(filter(obstacles.get, obstacles), "")

    @staticmethod
    def footprint(task: Task, workspace: int, resident: int) -> Footprint:
        shape, dim = task.shape, task.model.dim
        gradients = 2 * shape.chunks * (2 * shape.chunk_size + shape.negatives) * (dim + 8)
        scratch = (
            torch.get_num_threads()
            * (shape.chunk_size + shape.negatives)
            * (5 * dim + shape.chunk_size + 80)
        )
        return Footprint(shape.chunks, 0, 4 * (gradients + scratch))
