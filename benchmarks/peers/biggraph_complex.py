"""Time PyTorch-BigGraph: ComplEx with softmax and uniform negatives, then filtered ranking.

The settings are those of its FB15k example, with one Hogwild process a core. Left out of the
times, in its favour: import, the start of its processes, a first epoch and its checkpoints.
Its release on PyPI has no GPU trainer.
"""

import json
import logging
import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path

import attr
import numpy as np
import torch
from splits import Graph, read_graph, workload_parser
from torchbiggraph.config import ConfigSchema, parse_config
from torchbiggraph.edgelist import EdgeList
from torchbiggraph.entitylist import EntityList
from torchbiggraph.eval import do_eval_and_report_stats
from torchbiggraph.filtered_eval import FilteredRankingEvaluator
from torchbiggraph.graph_storages import EDGE_STORAGES, ENTITY_STORAGES, RELATION_TYPE_STORAGES
from torchbiggraph.train import train


class EpochTimer(logging.Handler):
    """Times each epoch from its log: reading, shuffling and training, but no checkpoint."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: list[float] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage().startswith("Starting epoch"):
            self.started = record.created
        elif record.getMessage().startswith("Finished epoch"):
            self.seconds.append(record.created - self.started)


def near_test(graph: Graph) -> np.ndarray:
    """The edges that share a query with a test triple. Its filter is built an edge at a time."""
    every, test = np.concatenate(list(graph.splits.values())), graph.splits["test"]
    queries = [(x[:, [0, 2]] * graph.relations + x[:, 1:2]).T for x in (every, test)]
    return every[np.any([np.isin(*side) for side in zip(*queries, strict=True)], 0)]


def store(graph: Graph, splits: dict[str, np.ndarray], work: Path) -> None:
    """Write its input through its storage classes, since its TSV importer takes minutes."""
    entities = ENTITY_STORAGES.make_instance(str(work))
    entities.save_count("all", 0, graph.entities)
    RELATION_TYPE_STORAGES.make_instance(str(work)).save_count(graph.relations)
    for split, triples in splits.items():
        heads, relations, tails = torch.from_numpy(triples).T.contiguous()
        edges = EdgeList(EntityList.from_tensor(heads), EntityList.from_tensor(tails), relations)
        storage = EDGE_STORAGES.make_instance(str(work / split))
        storage.prepare()
        with storage.save_edges_by_appending(0, 0) as appender:
            appender.append_edges(edges)


def time_epochs(config: ConfigSchema) -> list[float]:
    timer, logger = EpochTimer(), logging.getLogger("torchbiggraph")
    logger.setLevel(logging.INFO)
    logger.addHandler(timer)
    train(config)
    logger.removeHandler(timer)
    return timer.seconds


def mark_ready(work: Path) -> None:
    (work / f"ready-{os.getpid()}").write_text(str(time.time()))


def time_ranking(
    config: ConfigSchema, work: Path, batch_size: int, *known: str
) -> dict[str, float]:
    config = attr.evolve(
        config,
        edge_paths=[str(work / "test")],
        relations=[attr.evolve(relation, all_negs=True) for relation in config.relations],
        num_uniform_negs=0,
        num_batch_negs=0,
        batch_size=batch_size,
    )
    started = time.time()
    filters = [str(work / split) for split in known]
    evaluator = FilteredRankingEvaluator(config, filters)
    filtering = time.time() - started
    reports = do_eval_and_report_stats(
        config, evaluator=evaluator, subprocess_init=partial(mark_ready, work)
    )
    *_, (finished, stats) = ((time.time(), report[-1]) for report in reports)
    ranking = finished - min(float(file.read_text()) for file in work.glob("ready-*"))
    return {
        "ranking_seconds": filtering + ranking,
        "of_which_filter_seconds": filtering,
        "mrr": stats.metrics["mrr"],
    }


def curve(config: ConfigSchema, work: Path, batch_size: int) -> Iterator[tuple[float, float]]:
    """The seconds of training so far and the test MRR, after each epoch."""
    seconds = 0.0
    for epoch in range(1, config.num_epochs):
        so_far = attr.evolve(config, num_epochs=epoch)  # it resumes from its checkpoint
        seconds += sum(time_epochs(so_far))
        yield seconds, time_ranking(so_far, work, batch_size, "near")["mrr"]


def main() -> None:
    parser = workload_parser(__doc__, dim=200, batch_size=1000, negatives=100)
    parser.add_argument("--epochs", type=int, default=2, help="timed, after one that is not")
    parser.add_argument("--rank", action="store_true", help="then rank the test split")
    parser.add_argument("--rank-batch-size", type=int, default=250)
    parser.add_argument("--curve", action="store_true", help="rank after each epoch instead")
    parser.add_argument("--config", type=json.loads, default={}, help="further settings, in JSON")
    args = parser.parse_args()
    graph = read_graph(args.data)
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        store(graph, graph.splits | ({"near": near_test(graph)} if args.curve else {}), work)
        config = parse_config(
            {
                "entity_path": folder,
                "edge_paths": [str(work / "train")],
                "checkpoint_path": str(work / "model"),
                "entities": {"all": {"num_partitions": 1}},
                "relations": [
                    {"name": "all", "lhs": "all", "rhs": "all", "operator": "complex_diagonal"}
                ],
                "dynamic_relations": True,
                "dimension": args.dim,
                "global_emb": False,
                "comparator": "dot",
                "loss_fn": "softmax",
                "lr": 0.1,
                "num_epochs": 1 + args.epochs,
                "batch_size": args.batch_size,
                "num_batch_negs": 0,
                "num_uniform_negs": args.negatives,
                "workers": args.threads,
                "hogwild_delay": 0.0,
                "eval_fraction": 0.0,
                **args.config,
            }
        )
        if args.curve:
            return print(json.dumps(list(curve(config, work, args.rank_batch_size))))
        seconds = time_epochs(config)[1:]
        result = {
            "system": "PyTorch-BigGraph",
            "version": version("torchbiggraph"),
            "edges_per_second": len(graph.splits["train"]) * len(seconds) / sum(seconds),
            "epoch_seconds": seconds,
            # With no batch negatives, it shares each draw among as many edges as it has rows.
            "chunk_size": args.negatives,
        }
        if args.rank:
            result |= time_ranking(config, work, args.rank_batch_size, *graph.splits)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
