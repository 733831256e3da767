"""The step of ComplEx and DistMult with the sampled softmax, as one CPU kernel.

Eager torch spends half of this step on passes over memory. `Step` is its twin.
"""

import torch

from distkge.kernels import cpu
from distkge.kernels.cpu.fused import product_softmax
from distkge.kernels.cpu.threads import launch
from distkge.models import ComplEx, DistMult
from distkge.parallel.table import Table
from distkge.sampling.batches import Batch
from distkge.training.objective import Objective
from distkge.training.step import Gradients

MOST_SCORES = 1 << 21  # of a chunk


def fuses(objective: Objective) -> bool:
    """Whether the kernel computes this objective, and has work for every thread."""
    options, shape = objective.options, objective.shape
    extras = options.dropout, options.relation_prediction, options.degree_negatives, options.freeze
    return (
        objective.kernels is cpu
        and type(objective.model) in (ComplEx, DistMult)
        and (options.loss, options.mask, shape.tile_size) == ("softmax", "target", 1)
        and (options.regularizer == "n3" or not options.regularization)
        and not any(extras)
        and 0 < shape.negatives * shape.chunk_size <= MOST_SCORES
        and torch.get_num_threads() <= 2 * shape.chunks
    )


class FusedStep:
    def __init__(self, objective: Objective, entities: Table, relations: Table) -> None:
        self._shape = shape = objective.shape
        self._tables = entities.values, relations.values
        self._settings = (
            objective.model.is_complex,
            objective.shift,
            objective.options.regularization,
        )
        groups, edges = 2 * shape.chunks, shape.chunk_size
        self._outputs = (
            torch.empty(groups, dtype=torch.float64),
            entities.values.new_empty(groups, 2 * edges + shape.negatives, entities.width),
            relations.values.new_empty(groups, edges, relations.width),
        )

    def __call__(self, batch: Batch) -> Gradients:
        shape, rows = self._shape, batch.entity_rows
        relations = batch.relation_rows.view(shape.relation_ids)
        inputs = batch.entity_ids, rows, relations, batch.weights
        launch(product_softmax, *self._tables, *inputs, *self._settings, *self._outputs)
        losses, by_entity, by_relation = self._outputs
        rows = torch.cat([rows, rows[:, :, : shape.chunk_size].flip(1)], 2)
        return (
            losses.sum(),
            [(rows.flatten(), by_entity.flatten(0, 1))],
            [(relations.expand(-1, 2, -1).flatten(), by_relation.flatten(0, 1))],
        )
