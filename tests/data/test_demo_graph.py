import os
import subprocess
import sys
from collections import defaultdict

from distkge.data.demo import demo_splits

INVERSES = {"parent_of": "child_of", "works_for": "employs"}
INVERSES |= {second: first for first, second in INVERSES.items()}
INVERSES |= {name: name for name in ("married_to", "sibling_of", "borders")}
COMPOSITIONS = {
    "grandparent_of": ("parent_of", "parent_of"),
    "lives_in_county": ("lives_in", "town_in"),
    "works_in": ("works_for", "based_in"),
}


def entities(triples):
    return {name for head, _, tail in triples for name in (head, tail)}


def test_splits_are_disjoint_and_train_has_every_entity():
    splits = demo_splits()
    everything = [triple for split in splits.values() for triple in split]
    assert list(splits) == ["train", "valid", "test"]
    assert 20_000 < len(set(everything)) == len(everything) < 30_000
    assert len(splits["valid"]) == len(splits["test"]) == 500
    assert entities(splits["train"]) == entities(everything)
    assert 2_000 < len(entities(everything)) < 5_000


def test_no_two_things_share_a_name():
    everything = [triple for split in demo_splits().values() for triple in split]
    for single in ("married_to", "lives_in", "works_for", "based_in", "town_in"):
        heads = [head for head, relation, _ in everything if relation == single]
        assert len(heads) == len(set(heads)) > 0
    kinds = [
        {head for head, relation, _ in everything if relation == kind}
        for kind in ("lives_in", "based_in", "town_in")
    ]
    assert len(set().union(*kinds)) == sum(map(len, kinds))


def test_held_out_triples_follow_from_train():
    splits = demo_splits()
    tails = defaultdict(set)
    for head, relation, tail in splits["train"]:
        tails[head, relation].add(tail)
    for head, relation, tail in splits["valid"] + splits["test"]:
        if relation in INVERSES:
            assert head in tails[tail, INVERSES[relation]]
        else:
            first, second = COMPOSITIONS[relation]
            assert any(tail in tails[middle, second] for middle in tails[head, first])


def test_every_process_gets_the_same_graph():
    code = "from distkge.data.demo import demo_splits; print(demo_splits())"
    for hash_seed in ("1", "2"):
        env = {**os.environ, "PYTHONHASHSEED": hash_seed}
        printed = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
        assert printed.strip() == str(demo_splits())
