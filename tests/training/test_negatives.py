"""A chunk's own answers as negatives: their weights, their chunks, and what they are good for."""

from collections import Counter

import numpy as np
import pytest
from recording import chunks_of, record_all

import distkge
from distkge.data.dataset import Dataset
from distkge.data.synthetic import generate
from distkge.models import ComplEx
from distkge.options import JobOptions
from distkge.parallel.group import Group
from distkge.sampling import counts
from distkge.support.jit import kernel
from distkge.training.unsaved import fresh_trainer


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("skewed"), 300, 12, 6000)


def batches_of(dataset, epochs=1, **given):
    with fresh_trainer(dataset, ComplEx, {"dim": 2, **given}, JobOptions(), Group()) as trainer:
        return [block.batches for epoch in range(epochs) for block in trainer.sampler.blocks(epoch)]


@pytest.mark.parametrize(
    "case",
    [
        {"chunk_size": 32},
        {"chunk_size": 500},  # most chunks have several relations
        {"chunk_size": 32, "tile_size": 8},
        {"chunk_size": 32, "degree_negatives": 0.5},
        {"chunk_size": 32, "degree_negatives": 0.5, "own_negatives": 0.0},
    ],
    ids=str,
)
def test_the_weighted_sum_is_the_exact_softmaxs_on_average(skewed, case):
    degrees = np.bincount(skewed.triples("train")[:, ::2].ravel(), minlength=300)
    exponentials = np.exp(np.random.default_rng(0).normal(size=300) / 2) * (1 + degrees) ** 0.7
    sums, plain = [], []
    for block in batches_of(
        skewed, 60, negatives=32, batch_size=1000, **{"own_negatives": 0.75, **case}
    ):
        ids = block.entity_ids[..., block.shape.chunk_size :].numpy()
        used = ids[..., 0] >= 0
        sums.append((exponentials[ids] * block.log_weights.exp().numpy()).sum(-1)[used] * 300 / 32)
        plain.append(exponentials[ids].sum(-1)[used] * 300 / 32)
    assert np.concatenate(sums).mean() == pytest.approx(exponentials.sum(), rel=0.03)
    assert np.concatenate(plain).mean() > 2 * exponentials.sum()


def test_own_negatives_are_the_chunks_targets_and_mostly_of_one_relation(skewed):
    case = {"negatives": 16, "chunk_size": 16, "own_negatives": 0.75}
    chunks = [
        x for step in record_all(skewed.folder, {"": case})[""]["steps"] for x in chunks_of(step)
    ]
    for edges, (tails, heads) in chunks:
        assert Counter(x for x, _ in tails[: min(12, len(edges))]) <= Counter(
            t for _, _, t in edges
        )
        assert Counter(x for x, _ in heads[: min(12, len(edges))]) <= Counter(
            h for h, _, _ in edges
        )
    assert sum(len({r for _, r, _ in edges}) > 1 for edges, _ in chunks) < len(chunks) / 8


def test_fifteen_thousand_rare_relations_need_no_padding(tmp_path):
    blocks = batches_of(generate(tmp_path, 20_000, 15_000, 200_000))
    seats = sum(block.weights.numel() for block in blocks)
    assert sum(int((block.weights > 0).sum()) for block in blocks) == 200_000 > 0.97 * seats


@pytest.mark.parametrize("slots", [counts.MOST_SLOTS, 1024])
def test_counts_are_right_and_only_small_ones_are_lost(skewed, monkeypatch, slots):
    monkeypatch.setattr(counts, "MOST_SLOTS", slots)
    table = counts.count_answers(skewed, np.arange(12, dtype=np.int32), Group())
    exact = Counter(map(tuple, Dataset(skewed.folder).triples("train")[:, 1:].tolist()))
    found = np.array([(n, probe(table, r, t)) for (r, t), n in exact.items()])
    kept = found[found[:, 1] > 0]
    np.testing.assert_allclose(kept[:, 1], kept[:, 0], rtol=0.05)
    assert (found[found[:, 0] >= 20, 1] > 0).mean() > 0.9 and (len(kept) / len(found) > 0.95) == (
        slots > 1024
    )
    assert not any(probe(table, 3, absent) for absent in range(300, 3000))


@kernel("f4(u4[::1], i8, i8)")
def probe(table, relation, tail):
    return counts.count_of(table, relation, 0, tail)


def hub_graph(random):
    """Papers cite the genes of their topic, which are few and so are hubs."""
    topics, genes = 40, 6
    papers = np.repeat(np.arange(6000), 4)
    chosen = papers % topics * genes + random.zipf(1.5, len(papers)) % genes
    return sorted(
        {(f"gene{g}", "cited_in", f"paper{p}") for g, p in zip(chosen, papers, strict=True)}
    )


def test_partitions_cost_a_graph_with_hubs_no_accuracy(tmp_path):
    dataset = distkge.prepare(hub_graph(np.random.default_rng(0)), tmp_path / "graph")
    options = {"dim": 32, "epochs": 10, "regularization": 0.01, "eval_every": 0, "device": "cpu"}

    def mrr(partitions, seed):
        out = tmp_path / f"{partitions}-{seed}"
        run = distkge.train(dataset, out, **options, partitions=partitions, seed=seed)
        return run.evaluate(by="side")["by_side"]["head"]["mrr"]

    whole, parked = (
        np.mean([mrr(partitions, seed) for seed in range(3)]) for partitions in (2, 16)
    )
    assert parked > whole - 0.018 and whole > 0.6  # training bucket by bucket loses 0.023
