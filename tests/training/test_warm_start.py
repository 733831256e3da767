import numpy as np
import pytest
from graphs import QUICK, random_graph, write_tsv

import distkge

OLD = random_graph(40, 3, 400)
NEW = [t for t in OLD if "e0" not in t] + [(f"n{i}", "fresh", f"e{i + 1}") for i in range(8)]
KEPT = [f"e{i}" for i in range(1, 40)]


@pytest.fixture(scope="module", params=["complex", "transh"])
def earlier(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier") / "run"
    distkge.train(OLD, folder, **QUICK, model=request.param, holdout=0)
    return folder


@pytest.mark.parametrize("job", [{}, {"partitions": 6}])
def test_frozen_rows_stay_equal_bit_for_bit(earlier, tmp_path, capsys, job):
    before = distkge.load(earlier)
    run = distkge.train(
        NEW, tmp_path / "run", init_from=earlier, freeze=True, epochs=2, holdout=0, **job
    )
    said = capsys.readouterr().err
    assert (
        "entities: 39 kept, 8 new, 1 dropped" in said
        and "relations: 3 kept, 1 new, 0 dropped" in said
    )
    assert run.embeddings(KEPT).tobytes() == before.embeddings(KEPT).tobytes()
    for reverse in False, True:
        rows = (one.relation_embeddings(["r0", "r1", "r2"], reverse) for one in (run, before))
        assert np.array_equal(*rows)
    new = run.embeddings(["n0"])
    assert not np.array_equal(
        new,
        distkge.train(NEW, tmp_path / "run", epochs=9, holdout=0, eval_every=0).embeddings(["n0"]),
    )
    assert (
        distkge.load(tmp_path / "run").embeddings(KEPT).tobytes()
        == before.embeddings(KEPT).tobytes()
    )


def test_kept_rows_start_where_they_were_and_then_move(earlier, tmp_path):
    run = distkge.train(NEW, tmp_path / "run", init_from=earlier, epochs=1, lr=1e-4, holdout=0)
    change = np.abs(run.embeddings(KEPT) - distkge.load(earlier).embeddings(KEPT))
    assert 0 < change.max() < 1e-2


def test_triples_that_an_earlier_run_trained_on_are_not_scored(earlier, tmp_path):
    unseen = [("e1", "fresh", "e2"), ("e3", "fresh", "e9")]
    write_tsv(tmp_path / "data/train.tsv", NEW[5:])
    write_tsv(tmp_path / "data/test.tsv", NEW[:5] + unseen)
    for name, source in ("second", earlier), ("third", tmp_path / "second"):
        run = distkge.train(tmp_path / "data", tmp_path / name, init_from=source, epochs=1)
        scores = run.evaluate()
        assert (scores["triples"], scores["left_out"]) == (2, 5)


def test_rows_of_another_meaning_are_refused(earlier, tmp_path):
    with pytest.raises(distkge.UserError, match="has --dim 8, not 10"):
        distkge.train(NEW, tmp_path / "run", init_from=earlier, dim=10)
    with pytest.raises(distkge.UserError, match="no entity in common"):
        distkge.train([("x", "r0", "y")], tmp_path / "run", init_from=earlier)


@pytest.mark.parametrize("job", [{}, {"partitions": 6}])
def test_entities_that_the_new_data_lacks_are_kept_as_they_were(earlier, tmp_path, job):
    dataset = distkge.prepare(NEW, tmp_path / "data")
    for epochs in 1, 2:
        run = distkge.train(
            dataset, tmp_path / "run", init_from=earlier, keep_entities=True, epochs=epochs, **job
        )
    before = distkge.load(earlier)
    assert [np.array_equal(run.embeddings([x]), before.embeddings([x])) for x in ("e0", "e1")] == [
        True,
        False,
    ]
    assert run.dataset.sizes == dataset.sizes and len(run.predict(head="e0", relation="r1")) == 10
    assert run.entities().sort_by("name")[1:] == distkge.train(
        dataset, tmp_path / "cold", **QUICK
    ).entities().sort_by("name")


@pytest.mark.parametrize("kind", ["parquet", "npy", "safetensors", "tsv", "word2vec"])
def test_a_start_from_an_export_or_from_one_of_its_files(earlier, tmp_path, kind):
    before = distkge.load(earlier)
    files = before.export(tmp_path / "export", kind, partitions=1)["files"]
    first = next(name for name in files if "entities" in name and name.count(".") == 1)
    for number, source in enumerate([tmp_path / "export" / first, tmp_path / "export"]):
        run = distkge.train(NEW, tmp_path / str(number), init_from=source, freeze=True, epochs=1)
        assert np.array_equal(run.embeddings(KEPT), before.embeddings(KEPT))
    assert np.array_equal(*(x.relation_embeddings(["r1"], True) for x in (run, before)))


def test_a_row_that_was_held_still_starts_again_with_the_usual_state(earlier, tmp_path):
    second = distkge.train(NEW, tmp_path / "run", init_from=earlier, keep_entities=True, epochs=1)
    second.export(tmp_path / "export")  # which has no state, so that all rows get the usual
    one_step = {"epochs": 1, "batch_size": 512, "holdout": 0}
    found = [
        distkge.train(OLD, tmp_path / f"from-{x}", init_from=tmp_path / x, **one_step)
        for x in ("run", "export")
    ]
    assert np.array_equal(*(run.embeddings(["e0"]) for run in found))


def test_no_protocol_counts_the_triples_that_an_earlier_run_trained_on(earlier, tmp_path):
    head = NEW[0][0]
    seen = [t for t in NEW if t[:2] == NEW[0][:2]]
    new = next((head, NEW[0][1], x) for x in KEPT if x != head and (*NEW[0][:2], x) not in OLD)
    write_tsv(tmp_path / "data/train.tsv", [t for t in NEW if t not in seen])
    write_tsv(tmp_path / "data/test.tsv", [*seen, new])
    run = distkge.train(tmp_path / "data", tmp_path / "run", init_from=earlier, epochs=1)
    found = run.evaluate(at=99)
    rank = (
        run.ranks()["tail_rank"][0].as_py()
        - (run.score([(head, new[1], head)]) > run.score([new]))[0]
    )
    assert found["ndcg@99"] == pytest.approx(1 / np.log2(1 + rank))
    lists = [
        {"head": h, "relation": r, "tail": t, "tail_candidates": KEPT[:3]}
        for h, r, t in (*seen, new)
    ]
    found = run.evaluate(candidates=lists)
    assert (found["triples"], found["left_out"]) == (1, len(seen))
