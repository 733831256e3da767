"""Trains for real, on any number of workers, and records every batch for the tests to check."""

from dataclasses import asdict

import naive
import numpy as np
import torch

from distkge.data.dataset import Dataset
from distkge.models.registry import find_model
from distkge.optim import OPTIMIZERS
from distkge.options import JobOptions, TrainOptions
from distkge.parallel.join import join
from distkge.parallel.launch import launch
from distkge.support.declare import split_options
from distkge.tables.reader import look_up
from distkge.training import trainer as trainers
from distkge.training.runner import epochs
from distkge.training.unsaved import fresh_trainer

BASE = {"dim": 6, "epochs": 1, "batch_size": 96, "negatives": 5, "chunk_size": 16}
OWN = {"own_negatives": 0.5, "anchor_negative": True}
BASE |= {"init_scale": 0.4, "lr": 0.02, "relation_lr": 0.01, "lr_decay": "none"}
BASE |= {"wire": "float32", "delay": False}


def record_all(folder, cases, workers=1, device="cpu"):
    """A recording for each case. Several workers are started once for all the cases."""
    call = {"folder": str(folder), "cases": cases, "device": device}
    return _record_all(**call) if workers == 1 else launch("recording:_record_all", call, workers)


def _record_all(folder, cases, device):
    with join(JobOptions(device=device, threads=1)) as group:
        usual = group.host
        found = {}
        for name, case in cases.items():
            group.host = group.gloo if "gloo" in name else usual
            found[name] = _record(Dataset(folder), {**BASE, **case}, group)
        return found


def _record(dataset, values, group):
    trainers.PROMPT_STEPS = 0
    given, job = split_options(values, TrainOptions, JobOptions)
    kind, job = find_model(given.get("model", "complex")), JobOptions(**job)
    with fresh_trainer(dataset, kind, given, job, group) as trainer:
        options, plan = trainer.options, trainer.plan
        tables = trainer.tables.values()

        def snapshot():
            rows = [look_up(table, np.arange(table.count), group).tolist() for table in tables]
            return rows + [one.flatten(1).tolist() for one in trainer.parameters.trained]

        before, steps, step = snapshot(), [], trainer.step
        sums = [torch.zeros(table.count + 1, table.width, dtype=torch.float64) for table in tables]

        def recording_step(batch):
            loss, found = result = step(batch)
            steps.append({**_describe(batch, plan.sampling.shape), "loss": float(loss)})
            pairs = (batch.entity_rows, batch.entity_ids), (batch.relation_rows, batch.relation_ids)
            for total, table, parts, (rows, ids) in zip(
                sums, tables, found.values(), pairs, strict=True
            ):
                id_of = torch.full((len(table.values),), -1)
                id_of[rows.flatten().cpu()] = ids.flatten().long().cpu()
                for at, gradients in parts:
                    total.index_put_((id_of[at.cpu()],), gradients.double().cpu(), accumulate=True)
            return result

        trainer.step, sent = recording_step, group.bytes_sent
        list(epochs(trainer))
        sent = group.bytes_sent - sent
        return {
            "options": asdict(options),
            "before": before,
            "after": snapshot(),
            "gradient_sums": [group.sum(total)[:-1].tolist() for total in sums],
            "steps": list(zip(*group.gather(steps), strict=True)),  # by step, then by rank
            "bytes_sent": group.gather(sent),
            "slots": plan.sampling.shape.edges,
        }


def _describe(batch, shape):
    """The chunks that have real edges: those edges, and each side's (negative, log weight)."""
    relations = batch.ids("relations")
    relations = relations[:, 0, : shape.tiles].repeat_interleave(shape.tile_size, 1).tolist()
    chunks = []
    negatives = batch.ids("negatives")
    logs = torch.zeros(negatives.shape) if batch.log_weights is None else batch.log_weights
    for (heads, tails), kinds, *drawn in zip(
        batch.ids("anchors").tolist(), relations, negatives.tolist(), logs.tolist(), strict=True
    ):
        if edges := [edge for edge in zip(heads, kinds, tails, strict=True) if edge[0] >= 0]:
            chunks.append(
                [edges, [list(zip(*side, strict=True)) for side in zip(*drawn, strict=True)]]
            )
    return {"chunks": chunks}


def chunks_of(step):
    return [chunk for rank in step for chunk in rank["chunks"]]


def assert_replays(folder, recording, tolerance=2e-4):
    """The same batches, through the naive formulas in one process, give the same results."""
    options, graph = TrainOptions(**recording["options"]), naive.Graph(Dataset(folder))
    tables = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in recording["before"]]
    names = options.optimizer, OPTIMIZERS[options.optimizer].for_relations or options.optimizer
    optimizers = list(map(naive.Optimizer, (*names, names[1]), tables))
    weights = {edge: naive.frequency_weight(options, graph, edge) for edge in graph.train}
    unit = np.mean(list(graph.train.values()))
    scale = len(weights) / sum(weights.values())
    weights = {edge: weight * graph.train[edge] / unit for edge, weight in weights.items()}
    for index, step in enumerate(recording["steps"]):
        work = [(tuple(edge), drawn) for edges, drawn in chunks_of(step) for edge in edges]
        terms = (weights[e] * naive.edge_terms(options, graph, tables, e, n) for e, n in work)
        objective = scale * sum(terms) / (2 * len(work))
        loss = sum(rank["loss"] for rank in step)
        np.testing.assert_allclose(loss, objective.item(), rtol=tolerance)
        entities = {one for (h, _, t), (a, b) in work for one in (h, t, *dict(a), *dict(b))}
        sides = range(1 + options.reciprocal)
        relations = {r + side * graph.relations for (_, r, _), _ in work for side in sides}
        touched = (
            range(graph.entities) if options.negatives == "all" else entities,
            range(len(tables[1])) if options.relation_prediction else relations,
            range(len(tables[-1])),
        )
        decay = 1 - index / len(recording["steps"]) * (options.lr_decay == "linear")
        rates = options.lr, options.relation_lr, options.relation_lr
        gradients = torch.autograd.grad(objective, tables)
        for optimizer, rows, g, rate in zip(optimizers, touched, gradients, rates, strict=False):
            optimizer.step(sorted(rows), g, rate * decay)
    for before, after, table in zip(recording["before"], recording["after"], tables, strict=True):
        moved = table.detach().numpy() - before
        np.testing.assert_allclose(
            np.subtract(after, before), moved, atol=10 * tolerance * np.abs(moved).max()
        )
