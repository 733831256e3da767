"""The step of ComplEx and DistMult with the sampled softmax, as one CPU kernel.

Eager torch spends half of this step on passes over memory. `AutogradStep` is its twin.
"""

import torch

from distkge.kernels import cpu
from distkge.kernels.cpu.fused import product_softmax
from distkge.kernels.cpu.threads import launch
from distkge.models import ComplEx, DistMult
from distkge.sampling.batches import Batch
from distkge.support.declare import flag
from distkge.training.steps.base import Footprint, Gradients, Step
from distkge.training.task import Task

MOST_SCORES = 1 << 21  # of a chunk
# Options that the kernel takes at any value, or that act outside a step. Any other must be off.
ANY_VALUE = """model dim reciprocal init_scale margin temperature negative_weight correction seed
    regularizer regularization weight_unit frequency_weights negatives chunk_size negative_pool
    local_negatives epochs batch_size optimizer lr relation_lr lr_decay delay eval_every patience
    valid_triples init_from""".split()  # noqa: SIM905
ONE_VALUE = {"loss": "softmax", "mask": "target", "tile_size": 1}


class FusedStep(Step):
    name = "fused"

    def __post_init__(self) -> None:
        task, tables = self.task, self.tables
        entities, relations = self._tables = tables["entities"].values, tables["relations"].values
        self._settings = task.model.is_complex, task.shift, task.options.regularization
        groups, edges = 2 * task.shape.chunks, task.shape.chunk_size
        self._outputs = (
            torch.empty(groups, dtype=torch.float64),
            entities.new_empty(groups, 2 * edges + task.shape.negatives, entities.shape[1]),
            relations.new_empty(groups, edges, relations.shape[1]),
        )

    def __call__(self, batch: Batch) -> Gradients:
        views = batch.views(of_rows=True)
        anchors, relations = views["anchors"][1], views["relations"][1]
        inputs = batch.entity_ids, batch.entity_rows, relations, batch.weights
        launch(product_softmax, *self._tables, *inputs, *self._settings, *self._outputs)
        losses, by_entity, by_relation = self._outputs
        entities = torch.cat([batch.entity_rows, anchors.flip(1)], 2)
        return losses.sum(), {
            "entities": [(entities.flatten(), by_entity.flatten(0, 1))],
            "relations": [(relations.expand(-1, 2, -1).flatten(), by_relation.flatten(0, 1))],
        }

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
            "too few chunks for the threads": torch.get_num_threads() > 2 * shape.chunks,
        }
        return next(filter(obstacles.get, obstacles), "")

    @staticmethod
    def footprint(task: Task, workspace: int, resident: int) -> Footprint:
        shape, dim = task.shape, task.model.dim
        gradients = 2 * shape.chunks * (3 * shape.chunk_size + shape.negatives) * (dim + 8)
        scratch = torch.get_num_threads() * shape.chunk_size * (2 * dim + shape.negatives + 80)
        return Footprint(shape.chunks, 0, 4 * (gradients + scratch))
