import json
import random
from collections import Counter, defaultdict
from itertools import combinations

import numpy as np
import pyarrow as pa
import pytest

from distkge.data.dataset import Edges
from distkge.data.demo import demo_splits
from distkge.data.patterns import find_patterns
from distkge.data.patterns_scan import Scanner
from distkge.data.writer import DatasetWriter
from distkge.support.storage import Location


def dataset_of(folder, train, test=()):
    """Named triples as a dataset of several row groups."""
    everything = [*train, *test]
    entities = {name: None for head, _, tail in everything for name in (head, tail)}
    relations = {relation: None for _, relation, _ in everything}
    entities, relations = ({n: i for i, n in enumerate(names)} for names in (entities, relations))
    writer = DatasetWriter(Location.of(folder), len(entities))
    for split, triples in {"train": train, "test": test}.items():
        ids = np.array([(entities[h], relations[r], entities[t]) for h, r, t in triples], np.int32)
        writer.edges(split, map(Edges, np.array_split(ids.reshape(-1, 3), 3)))
    writer.entities([pa.table({"name": [str(name) for name in entities]})])
    return writer.finish(pa.table({"name": list(relations)}), input="test")


def by_rule(report):
    found = {
        (p["pattern"], *p["relations"]): (p["support"], p["confidence"]) for p in report.patterns
    }
    assert len(found) == len(report.patterns)
    return found


def brute_force(train, test, min_support, min_confidence):
    """The patterns and the share given away, from the definitions."""
    pairs, leaving, linking = defaultdict(set), defaultdict(list), defaultdict(list)
    for x, relation, y in train:
        if x != y:
            pairs[relation].add((x, y))
            leaving[x].append((relation, y))
            linking[x, y].append(relation)

    def mirrored(one, other):
        return sum((y, x) in pairs[other] for x, y in pairs[one])

    counts = {}
    for name, edges in pairs.items():
        counts["symmetry", name] = mirrored(name, name), len(edges)
        counts["antisymmetry", name] = len(edges) - mirrored(name, name), len(edges)
    for one, other in combinations(sorted(pairs), 2):
        larger = max(len(pairs[one]), len(pairs[other]))
        counts["inversion", one, other] = mirrored(one, other), larger
    paths, closed = Counter(), Counter()
    for first, edges in pairs.items():
        for x, y in edges:
            for second, z in leaving[y]:
                if z != x:
                    paths[first, second] += 1
                    closed.update((first, second, third) for third in linking[x, z])
    counts |= {("composition", *rule): (hits, paths[rule[:2]]) for rule, hits in closed.items()}
    found = {
        rule: (hits, hits / cases)
        for rule, (hits, cases) in counts.items()
        if hits >= min_support
        and hits / cases >= (0.95 if rule[0] == "antisymmetry" else min_confidence)
    }
    given = sum(
        any(
            ("symmetry", name) in found if back == name else
            ("inversion", *sorted([name, back])) in found
            for back in linking[y, x]
        )
        for x, name, y in test
    )  # fmt: skip
    return found, given / len(test)


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs_match_brute_force(tmp_path, seed):
    rng = random.Random(seed)
    entities, relations = rng.choice([2, 6, 20, 60]), "abcde"[: rng.randint(1, 5)]
    triples = [
        (rng.randrange(entities), rng.choice(relations), rng.randrange(entities))
        for _ in range(rng.choice([8, 60, 300]))
    ]
    mirror = {name: rng.choice([name, "x", "y"]) for name in relations}
    share = rng.random()
    triples += [(t, mirror[r], h) for h, r, t in triples if rng.random() < share]
    triples = sorted(set(triples))
    rng.shuffle(triples)
    test, train = triples[: 1 + len(triples) // 10], triples[1 + len(triples) // 10 :]
    bars = {"min_support": rng.choice([1, 4]), "min_confidence": rng.choice([0.0, 0.3, 0.6])}
    report = find_patterns(dataset_of(tmp_path, train, test), **bars)
    assert not report.sampled
    assert (by_rule(report), report.given_away) == brute_force(train, test, **bars)


def test_the_demo_shows_its_planted_patterns(tmp_path):
    splits = demo_splits()
    report = find_patterns(dataset_of(tmp_path, splits["train"], splits["test"]))
    found = by_rule(report)
    assert (found, report.given_away) == brute_force(splits["train"], splits["test"], 10, 0.7)
    assert {rule for rule in found if rule[0] in ("symmetry", "inversion")} == {
        ("symmetry", "married_to"),
        ("symmetry", "sibling_of"),
        ("symmetry", "borders"),
        ("inversion", "child_of", "parent_of"),
        ("inversion", "employs", "works_for"),
    }
    assert ("antisymmetry", "parent_of") in found
    assert ("composition", "parent_of", "parent_of", "grandparent_of") in found
    assert ("composition", "works_for", "based_in", "works_in") in found

    printed = json.loads(json.dumps(report.patterns))
    everyone = {model for entry in printed for model in entry["models"]}
    assert len(everyone) == 9
    assert {entry["pattern"]: everyone - set(entry["models"]) for entry in printed} == {
        "symmetry": {"transe"},
        "antisymmetry": {"distmult"},
        "inversion": {"distmult"},
        "composition": {"distmult", "complex"},
    }
    text = report.text()
    assert "child_of <-> parent_of" in text and f"{report.given_away:.1%} of the test" in text
    assert "sample" not in text and len(text.splitlines()) < 45


def planted(rng):
    """Imperfect rules. Paths through the hub close often, and the others seldom."""
    triples = [(f"rare{i}", "rare", f"rare{i ^ 1}") for i in range(20)]
    for i in range(3000):
        for name, back, share in (("knows", "knows", 0.8), ("likes", "liked_by", 0.85)):
            triples.append((f"{name}{i}", name, f"other {name}{i}"))
            if rng.random() < share:
                triples.append((f"other {name}{i}", back, f"{name}{i}"))
    for middle, ins, outs, share in [("hub", 100, 100, 0.95)] + [
        (i, 1, 2, 0.4) for i in range(2000)
    ]:
        xs, zs = [f"x{middle} {i}" for i in range(ins)], [f"z{middle} {i}" for i in range(outs)]
        triples += [(x, "first", middle) for x in xs] + [(middle, "second", z) for z in zs]
        triples += [(x, "third", z) for x in xs for z in zs if rng.random() < share]
    rng.shuffle(triples)
    return triples[2000:], triples[:2000]


def test_samples_estimate_the_exact_figures(tmp_path):
    train, test = planted(random.Random(0))
    dataset = dataset_of(tmp_path, train, test)
    exact, given_away = brute_force(train, test, 10, 0.7)
    assert {rule[0] for rule in exact} == {"symmetry", "antisymmetry", "inversion", "composition"}
    reports = [
        find_patterns(dataset, min_confidence=0.6, limit=1500, seed=seed) for seed in range(20)
    ]
    assert all(report.sampled and "sample" in report.text() for report in reports)
    for rule, (support, confidence) in exact.items():
        supports, confidences = np.array([by_rule(report)[rule] for report in reports]).T
        assert supports.mean() == pytest.approx(support, rel=0.15), rule
        assert confidences.mean() == pytest.approx(confidence, abs=0.02), rule
    assert np.mean([report.given_away for report in reports]) == pytest.approx(given_away, abs=0.01)
    assert find_patterns(dataset, min_confidence=0.6, limit=1500, seed=0) == reports[0]


def test_paths_in_several_blocks_are_still_exact(tmp_path):
    star = [(i, "in", "hub") for i in range(60)] + [("hub", "out", 100 + i) for i in range(60)]
    star += [(i, "across", 100 + i) for i in range(60)]
    report = find_patterns(dataset_of(tmp_path, star), min_confidence=0, limit=200)
    assert not report.sampled
    assert by_rule(report)["composition", "in", "out", "across"] == (60, 1 / 60)


def test_closing_edges_are_bounded_where_many_relations_link_a_pair(tmp_path):
    rng, limit = random.Random(0), 3000
    pairs = list(combinations(range(20), 2))
    dense = [(x, name, y) for x, y in pairs for name in "abcdefghijkl" if rng.random() < 0.9]
    dataset = dataset_of(tmp_path, dense)
    scanner = Scanner(dataset, limit, seed=0)
    assert sum(len(paths.closed) for paths in scanner.paths(scanner.edges("train"), 32)) < 9 * limit
    exact, estimated = (
        np.array([value for rule, value in by_rule(report).items() if rule[0] == "composition"])
        for report in (
            find_patterns(dataset, min_support=0, min_confidence=0, limit=size)
            for size in (10**6, limit)
        )
    )
    np.testing.assert_allclose(estimated.mean(0), exact.mean(0), rtol=0.05)


def test_a_hub_does_not_blow_up_the_paths(tmp_path):
    spokes, limit = 5000, 10_000
    star = [(i, "in", "hub") for i in range(spokes)]
    star += [("hub", "out", spokes + i) for i in range(spokes)]
    scanner = Scanner(dataset_of(tmp_path, star), limit, seed=0)
    blocks = [paths.weights for paths in scanner.paths(scanner.edges("train"), 32)]
    assert max(map(len, blocks)) <= 3 * limit and sum(map(len, blocks)) <= 65 * limit
    assert sum(weights.sum() for weights in blocks) == pytest.approx(spokes**2)


@pytest.mark.parametrize("train", [[(1, "r", 1)], [(1, "r", 2)]])
def test_a_graph_with_no_pattern_and_no_test_split(tmp_path, train):
    report = find_patterns(dataset_of(tmp_path, train))
    assert (report.patterns, report.given_away) == ([], None)
    assert report.text().count("none found") == 4


def test_names_cannot_control_the_terminal(tmp_path):
    name = "\x1b[2Jwipe\n"
    report = find_patterns(dataset_of(tmp_path, [(i, name, i + 1) for i in range(20)]))
    assert report.patterns[0]["relations"] == [name]
    assert "\x1b" not in report.text() and "wipe" in report.text()
