"""The papers' formulas, an edge at a time in float64. They share no code with distkge."""

import math

import torch
from torch.nn.functional import logsigmoid

COMPLEX = ("complex", "rotate")


def as_complex(x):
    return torch.complex(*x.chunk(2, -1))


def score(options, h, r, t):
    """For one relation's row; h and t are vectors, or matrices of them."""
    name, d = options.model, options.dim
    if name == "distmult":
        return (h * r * t).sum(-1)
    if name == "complex":
        return (as_complex(h) * as_complex(r) * as_complex(t).conj()).sum(-1).real
    if name in ("rescal", "tucker"):
        return torch.einsum("...i,ij,...j->...", h, r.view(d, d), t)
    if name == "rotate":
        difference = (as_complex(h) * torch.exp(1j * r) - as_complex(t)).abs()
    else:
        width = d // 2 if name == "transd" else d
        difference = project(name, h, r[width:]) + r[:width] - project(name, t, r[width:])
    order = 2 if options.distance == "l2" else 1
    return options.margin - torch.linalg.vector_norm(difference, order, -1)


def project(name, e, rest):
    if name == "transh":
        w = rest / rest.norm()
        return e - (e @ w)[..., None] * w
    if name == "transr":
        d = e.shape[-1]
        return torch.einsum("ij,...j->...i", torch.eye(d) + rest.view(d, d) / d, e)
    if name == "transd":
        e, e_p = e.chunk(2, -1)
        return e + (e_p * e).sum(-1, keepdim=True) * rest
    return e


def loss(options, s, rivals, shares, scale=1.0):
    """A uniform draw has a share of 1, and stands for `scale` entities."""
    if options.loss == "softmax":
        return -s + torch.cat([s[None], rivals + (scale * shares).log()]).logsumexp(0)
    if options.loss == "margin":
        return (shares * (options.margin - s + rivals).clamp(min=0)).sum()
    if options.loss == "logistic":
        mean = (shares * logsigmoid(-rivals)).sum() / shares.sum().clamp(min=1e-30)
        return -logsigmoid(s) - options.negative_weight * mean
    p = (options.temperature * rivals.detach() + shares.log()).softmax(0)
    return -logsigmoid(s) - (p * logsigmoid(-rivals)).sum()


def penalty(options, anchor, r, target, query):
    if options.regularizer == "dura":
        return sum(x.square().sum() for x in (anchor, target, query))
    factors = [anchor, target] + [r] * (options.model != "rotate")
    sizes = [as_complex(x).abs() if options.model in COMPLEX else x.abs() for x in factors]
    return sum((x ** (3 if options.regularizer == "n3" else 2)).sum() for x in sizes)


def edge_terms(options, graph, tables, edge, negatives):
    """Loss + regulariser of an edge, over both sides. Each side has (id, log share) pairs."""
    entities, relations, *core = tables
    relations = relations @ core[0] if core else relations  # TuckER is RESCAL with such matrices
    h, r, t = edge
    total = 0
    for side, (anchor, target) in enumerate([(h, t), (t, h)]):
        own = r + side * graph.relations * options.reciprocal
        forward = side == 0 or options.reciprocal

        def scores(ids, row=relations[own], anchor=anchor, forward=forward):
            pair = entities[anchor], entities[ids]
            return (
                score(options, pair[0], row, pair[1])
                if forward
                else score(options, pair[1], row, pair[0])
            )

        exact = options.negatives == "all"
        drawn = [(j, 0.0) for j in range(graph.entities)] if exact else negatives[side]
        drawn = [(j, math.exp(log)) for j, log in drawn if j != target]
        if options.mask == "known":
            drawn = [x for x in drawn if ((h, r, x[0]), (x[0], r, t))[side] not in graph.train]
        scale = 1 if exact or not options.correction else graph.entities / options.negatives
        if options.anchor_negative and anchor != target:
            share = 1 / scale if options.loss == "softmax" else options.negatives / graph.entities
            drawn.append((anchor, share))
        ids, shares = (
            [j for j, _ in drawn],
            torch.tensor([x for _, x in drawn], dtype=torch.float64),
        )
        total = total + loss(options, scores(target), scores(ids), shares, scale)
        if options.regularization:
            query = None
            if options.regularizer == "dura":  # of RESCAL
                matrix = relations[own].view(options.dim, -1)
                query = entities[anchor] @ (matrix if forward else matrix.T)
            rows = entities[anchor], tables[1][own], entities[target]
            total = total + options.regularization * penalty(options, *rows, query)
        if options.relation_prediction:
            every = torch.stack([scores(target, row) for row in relations])
            total = total - options.relation_prediction * every.log_softmax(0)[own]
    return total


def frequency_weight(options, graph, edge):
    h, r, t = edge
    weight = 1
    if options.frequency_weights:
        count = sum((a, b) == (h, r) for a, b, _ in graph.train)
        weight /= math.sqrt(count + sum((b, c) == (r, t) for _, b, c in graph.train) + 6)
    return weight


class Graph:
    def __init__(self, dataset):
        self.entities, self.relations = dataset.entities, dataset.relations
        self.train = {}  # each edge's weight
        for edges in map(dataset.read, dataset.cells("train")):
            weights = [1.0] * len(edges) if edges.weights is None else edges.weights.tolist()
            self.train |= zip(map(tuple, edges.triples.tolist()), weights, strict=True)
        ends = torch.tensor(list(self.train))[:, ::2].flatten()
        self.degrees = ends.bincount(minlength=self.entities).double()


class Optimizer:
    """Steps the rows that a batch touched."""

    def __init__(self, name, values):
        self.name, self.values, self.steps = name, values, 0
        self.mean, self.square = torch.zeros_like(values), torch.zeros_like(values)

    @torch.no_grad()
    def step(self, rows, gradient, rate):
        g, self.steps = gradient[rows], self.steps + 1
        if self.name == "adam":
            self.mean[rows] = 0.9 * self.mean[rows] + 0.1 * g
            self.square[rows] = 0.999 * self.square[rows] + 0.001 * g**2
            rate *= math.sqrt(1 - 0.999**self.steps) / (1 - 0.9**self.steps)
            g = self.mean[rows] / (self.square[rows].sqrt() + 1e-8)
        elif self.name != "sgd":
            assert self.name in ("adagrad", "row-adagrad")
            self.square[rows] += g**2 if self.name == "adagrad" else (g**2).mean(1, keepdim=True)
            g = g / (self.square[rows].sqrt() + 1e-10)
        self.values[rows] -= rate * g
