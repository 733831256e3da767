"""A batch's objective: the weighted sum, over its edges and both sides, of loss and regulariser."""

from torch import Tensor
from torch.nn.functional import cross_entropy, dropout

from distkge.models.losses import LOSSES, MASKED, OwnLoss
from distkge.sampling.batches import Batch
from distkge.training.negative_scores import NegativeScores
from distkge.training.task import Task


def objective(
    task: Task, batch: Batch, rows: dict[str, Tensor], resident_ids: Tensor, block: int
) -> Tensor:
    """A scalar, from the embeddings of each of the batch's views that is not empty.

    For a softmax over all entities, `rows["resident"]` has all that this worker holds, with
    `resident_ids`, and they are scored `block` at a time.
    """
    model, options, shape = task.model, task.options, task.shape
    anchors = rows["anchors"].unflatten(2, (shape.tiles, shape.tile_size))
    relations, random_relations = rows["relations"][:, :, :, None], None
    negatives = rows["negatives" if shape.negatives else "resident"]
    if options.dropout:
        anchors, negatives = (dropout(x, options.dropout) for x in (anchors, negatives))
        relations = relations if model.has_angles else dropout(relations, options.dropout)
    if shape.with_cells:
        relations, random_relations = relations.chunk(2, 2)

    queries = task.queries(anchors, relations)
    targets = model.transform(anchors.flip(1), relations)  # one side's anchor is the other's target
    positive = model.score(task.kernels.paired(queries, targets, model.comparator))
    itself: Tensor | None = None
    if (
        options.anchor_negative
    ):  # a symmetric relation scores (x, r, x) highly, and x is seldom drawn
        compared = task.kernels.paired(
            queries, model.transform(anchors, relations), model.comparator
        )
        is_loop = batch.ids("anchors") == batch.ids("anchors").flip(1)
        itself = model.score(compared).flatten(2).masked_fill(is_loop, MASKED)
    ids = batch.ids("negatives") if shape.negatives else resident_ids
    scores = NegativeScores(task, queries, relations, batch.ids("anchors").flip(1), negatives, ids)
    scores.known, scores.log_weights, scores.itself = batch.known, batch.log_weights, itself
    scores.random_relations, scores.block = random_relations, block
    loss = options.loss if isinstance(options.loss, OwnLoss) else LOSSES[options.loss]
    losses = loss(positive.flatten(2), scores, options)
    if options.regularization:
        penalties = _penalties(task, anchors, relations, queries).flatten(2)
        losses = losses + options.regularization * penalties
    if options.relation_prediction:
        misses = _relation_losses(task, anchors, rows["all_relations"], batch)
        losses = losses + options.relation_prediction * misses
    return (losses * batch.weights[:, None]).sum()


def _penalties(task: Task, anchors: Tensor, relations: Tensor, queries: Tensor) -> Tensor:
    model, kind = task.model, task.options.regularizer

    def size(rows: Tensor) -> Tensor:
        return task.kernels.cubes(rows, model.is_complex) if kind == "n3" else rows.square().sum(-1)

    total = size(anchors).sum(1, keepdim=True)  # the head and the tail
    if kind == "dura":
        return total + size(queries)
    return total if model.has_angles else total + size(relations)


def _relation_losses(task: Task, anchors: Tensor, relations: Tensor, batch: Batch) -> Tensor:
    """A softmax over all relations, given the two entities."""
    shape, model, sides = task.shape, task.model, slice(task.shape.directions)
    queries = model.relation_query(anchors[:, sides], anchors.flip(1)[:, sides]).flatten(0, 3)
    compared = task.kernels.pairwise(queries[None], relations[None], model.comparator)[0]
    labels = batch.ids("relations")[:, :, : shape.tiles].repeat_interleave(shape.tile_size, 2)
    scores = model.score(compared.to(queries.dtype))
    losses = cross_entropy(scores, labels.flatten().long(), ignore_index=-1, reduction="none")
    return losses.view(labels.shape)
