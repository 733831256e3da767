"""A trainer as a competent user would write it in plain torch. It uses nothing from distkge.

Both sides are corrupted, a chunk of edges shares its negatives, matrix products use TF32, and
row-wise Adagrad touches only the batch's rows. The edges stay on the device.
"""

import time
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# `transe` takes the L1 norm. The distance models train with the self-adversarial loss.
SOFTMAX_MODELS = ("complex", "distmult", "rescal")
MODELS = (*SOFTMAX_MODELS, "transe", "transe-l2", "rotate", "transr")
MARGIN = 9.0
RATE = 0.1


class Table:
    """Embedding rows under row-wise Adagrad."""

    def __init__(self, weights: Tensor) -> None:
        self.weights = weights
        self.state = weights.new_zeros(len(weights))

    def update(self, ids: Tensor, gradients: Tensor) -> None:
        ids, slots = ids.unique(return_inverse=True)
        sums = gradients.new_zeros(len(ids), gradients.shape[1]).index_add_(0, slots, gradients)
        self.state.index_add_(0, ids, sums.square().mean(1))
        sums *= (self.state[ids] + 1e-10).rsqrt()[:, None]
        self.weights.index_add_(0, ids, sums, alpha=-RATE)


class Trainer:
    def __init__(
        self, model: str, entities: int, relations: int, dim: int, negatives: int, device: str
    ) -> None:
        if model not in MODELS:
            raise ValueError(f"the baseline has no {model}; choose from {', '.join(MODELS)}")
        self.model, self.negatives = model, negatives
        width = {"rotate": dim // 2, "rescal": dim * dim, "transr": dim * dim + dim}.get(model, dim)
        self.entities = Table(torch.empty(entities, dim, device=device).normal_(std=0.1))
        self.relations = Table(torch.empty(relations, width, device=device).normal_(std=0.1))

    def step(self, batch: Tensor) -> Tensor:
        """Train on [chunks, chunk size, 3] ids, of which -1 is padding. Returns the mean loss."""
        chunks, size, _ = batch.shape
        real = batch[..., 0] >= 0
        heads, relation_ids, tails = batch.clamp(min=0).unbind(-1)
        if has_matrices(self.model):
            relation_ids = relation_ids[:, :1]
        drawn = torch.randint(
            len(self.entities.weights), (2 * chunks * self.negatives,), device=batch.device
        )
        ids = torch.cat([heads.flatten(), tails.flatten(), drawn])
        rows = F.embedding(ids, self.entities.weights).requires_grad_()
        relations = F.embedding(relation_ids, self.relations.weights).requires_grad_()
        ends, rivals = rows.split([2 * chunks * size, len(drawn)])
        positive, negative = score(
            self.model,
            ends.view(2, chunks, size, -1),
            relations,
            rivals.view(2, chunks, self.negatives, -1),
        )
        if self.model in SOFTMAX_MODELS:
            losses = F.softplus(negative.logsumexp(-1) - positive)
        else:
            positive, negative = MARGIN + positive, MARGIN + negative
            weights = negative.detach().softmax(-1)
            losses = F.softplus(-positive) + (weights * F.softplus(negative)).sum(-1)
        loss = (losses * real).sum()
        row_gradients, relation_gradients = torch.autograd.grad(loss, (rows, relations))
        self.entities.update(ids, row_gradients)
        self.relations.update(relation_ids.flatten(), relation_gradients.flatten(0, 1))
        return loss.detach() / (2 * real.sum())


def has_matrices(model: str) -> bool:
    return model in ("rescal", "transr")


def score(model: str, ends: Tensor, relations: Tensor, rivals: Tensor) -> tuple[Tensor, Tensor]:
    """The scores of the edges, and of each side against its chunk's negatives.

    ends: [2, chunks, size, dim], heads then tails. rivals: [2, chunks, negatives, dim], for the
    tails then for the heads. relations: [chunks, size, width], or [chunks, 1, width] for matrices.
    """
    dim = ends.shape[-1]
    if model == "transr":
        matrices, relations = relations.split([dim * dim, dim], -1)
        matrices = matrices.reshape(-1, dim, dim)
        ends, rivals = ends @ matrices, rivals @ matrices
    heads, tails = ends
    if model == "rescal":
        matrices = relations.view(-1, dim, dim)
        forward, backward = heads @ matrices, tails @ matrices.mT
    elif model == "distmult":
        forward, backward = heads * relations, tails * relations
    elif model in ("complex", "rotate"):
        re, im = (
            relations.chunk(2, -1) if model == "complex" else (relations.cos(), relations.sin())
        )
        forward, backward = times(heads, re, im), times(tails, re, -im)
    else:
        forward, backward = heads + relations, tails - relations
    queries = torch.stack([forward, backward])

    if model in SOFTMAX_MODELS:
        return (forward * tails).sum(-1), queries @ rivals.mT
    if model == "rotate":
        return -moduli(forward - tails), -moduli(queries.unsqueeze(-2) - rivals.unsqueeze(-3))
    p = 1 if model == "transe" else 2
    if p == 1 and queries.is_cuda:
        # cdist's own L1 gradient holds the same intermediate on a GPU, and has size limits.
        distances = (queries.unsqueeze(-2) - rivals.unsqueeze(-3)).abs().sum(-1)
    else:
        distances = torch.cdist(queries, rivals, p=p)
    return -(forward - tails).norm(p=p, dim=-1), -distances


def times(vectors: Tensor, re: Tensor, im: Tensor) -> Tensor:
    """A complex product. A vector is its real half, then its imaginary half."""
    a, b = vectors.chunk(2, -1)
    return torch.cat([a * re - b * im, a * im + b * re], -1)


def moduli(vectors: Tensor) -> Tensor:
    re, im = vectors.chunk(2, -1)
    return (re * re + im * im + 1e-30).sqrt().sum(-1)


def epoch_chunks(triples: Tensor, size: int, by_relation: bool) -> Tensor:
    """The edges, shuffled, as [chunks, size, 3] padded with -1.

    By relation, each chunk has one relation and so needs one matrix, not one for each edge.
    """
    triples = triples[torch.randperm(len(triples), device=triples.device)]
    if not by_relation:
        return F.pad(triples, (0, 0, 0, -len(triples) % size), value=-1).view(-1, size, 3)
    relations, order = triples[:, 1].sort(stable=True)
    gaps = -relations.bincount() % size
    slots = torch.arange(len(triples), device=triples.device) + (gaps.cumsum(0) - gaps)[relations]
    padded = triples.new_full((len(triples) + int(gaps.sum()), 3), -1)
    padded[slots] = triples[order]
    chunks = padded.view(-1, size, 3)
    return chunks[torch.randperm(len(chunks), device=triples.device)]


def batches(triples: Tensor, batch_size: int, chunk: int, by_relation: bool) -> Iterator[Tensor]:
    """Epoch after epoch."""
    while True:
        yield from epoch_chunks(triples, chunk, by_relation).split(batch_size // chunk)


def run(
    triples: np.ndarray,
    entities: int,
    relations: int,
    *,
    model: str,
    dim: int,
    batch_size: int,
    negatives: int,
    chunk_size: int,
    device: str,
    threads: int,
    seconds: float,
) -> float:
    """Edges a second over about `seconds` of training, after two steps of warm-up."""
    settings = torch.get_num_threads(), torch.backends.cuda.matmul.allow_tf32
    torch.set_num_threads(threads)
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        trainer = Trainer(model, entities, relations, dim, negatives, device)
        edges = torch.tensor(triples, dtype=torch.int64, device=device)
        stream = batches(edges, batch_size, min(chunk_size, batch_size), has_matrices(model))
        for batch in islice(stream, 2):
            trainer.step(batch).item()
        trained = edges.new_zeros(())
        started = time.perf_counter()
        for batch in stream:
            loss = trainer.step(batch)
            trained += (batch[..., 0] >= 0).sum()
            if time.perf_counter() - started >= seconds:
                break
        if not loss.isfinite():  # this also waits for the device
            raise FloatingPointError(f"the baseline's {model} diverged")
        return trained.item() / (time.perf_counter() - started)
    finally:
        torch.set_num_threads(settings[0])
        torch.backends.cuda.matmul.allow_tf32 = settings[1]
