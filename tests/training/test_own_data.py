"""A run answers from its own data or not at all, whatever is done around it."""

import errno
import os
import shutil
import sys
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.fs
import pytest
from fsspec.implementations.arrow import ArrowFSWrapper
from graphs import QUICK, assert_same_model, finish, random_graph, start, write_tsv

import distkge
from distkge import UserError
from distkge.inference import prediction
from distkge.support.storage import Location

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"


def overwrite(source, target):
    """As `cp -r source/. target` does: in place, and so through any hard link."""
    shutil.copytree(source, target, dirs_exist_ok=True, copy_function=shutil.copyfile)


def renamed(triples):
    return [(f"x{h}", r, f"x{t}") for h, r, t in triples]


def test_overwriting_the_source_changes_no_run(tmp_path):
    edges = random_graph(30, 2, 200)
    distkge.prepare(edges, tmp_path / "ds"), distkge.prepare(renamed(edges), tmp_path / "other")
    before = distkge.train(tmp_path / "ds", tmp_path / "run", **QUICK).predict(
        head="e1", relation="r0"
    )
    overwrite(tmp_path / "other", tmp_path / "ds")
    assert distkge.load(tmp_path / "run").predict(head="e1", relation="r0") == before
    overwrite(tmp_path / "other", tmp_path / "run/dataset")
    with pytest.raises(UserError, match="run/dataset has been overwritten"):
        distkge.load(tmp_path / "run")


def test_a_source_with_a_changed_file_is_not_copied(graph, tmp_path):
    shutil.copytree(graph, tmp_path / "ds")
    other = distkge.prepare(renamed(random_graph(61, 4, 900)), tmp_path / "other", holdout=0.2)
    overwrite(Path(other.folder.path, "entities"), tmp_path / "ds/entities")
    with pytest.raises(UserError, match=r"part-00000\.parquet is damaged or has been changed"):
        distkge.train(tmp_path / "ds", tmp_path / "run", **QUICK)


@pytest.fixture
def linked(tmp_path):
    """A run of format 1, hard-linked to its source as that release left it."""
    shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    shutil.copytree(tmp_path / "run/dataset", tmp_path / "ds", copy_function=os.link)
    for file in (tmp_path / "run").rglob("*"):
        os.utime(file, (1e9, 1e9 + (file.name == "run.json")))
    return tmp_path


@pytest.mark.parametrize("entities", [18, 19])
def test_a_linked_run_that_was_overwritten_is_refused(linked, entities):
    assert distkge.load(linked / "run").evaluate()["triples"] == 8
    edges = random_graph(entities, 2, 200)
    edges = sorted(edges, key=hash_free)[:45]
    other = distkge.prepare(edges, linked / "other", holdout=0)
    assert (other.entities, other.sizes["train"]) == (entities, 45)
    overwrite(linked / "other", linked / "ds")
    with pytest.raises(UserError, match="has been overwritten"):
        distkge.load(linked / "run")


def hash_free(edge):
    """An order in which every entity comes early."""
    return edge[1], (int(edge[2][1:]) - int(edge[0][1:])) % 18


def test_resuming_a_linked_run_gives_it_a_copy(linked):
    distkge.train(linked / "ds", linked / "run", epochs=4, delay=True)
    assert {file.stat().st_nlink for file in (linked / "ds").rglob("[!.]*.*")} == {1}
    assert distkge.load(linked / "run").options.delay


def test_a_loaded_run_follows_further_training(graph, tmp_path):
    run = distkge.train(graph, tmp_path / "run", **QUICK)
    before = run.predict(head="e1", relation="r0")
    later = distkge.train(graph, tmp_path / "run", epochs=6)
    assert (
        run.predict(head="e1", relation="r0") == later.predict(head="e1", relation="r0") != before
    )
    assert run.options.epochs == 6
    shutil.rmtree(tmp_path / "run")
    distkge.train(graph, tmp_path / "run", **QUICK)
    with pytest.raises(UserError, match="now holds another run"):
        run.predict(head="e1", relation="r0")


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_call_answers_from_one_model_while_a_job_saves(graph, tmp_path, monkeypatch, has_locks):
    folder = tmp_path / "run" if has_locks else f"memory://{tmp_path.name}/run"
    run, triples = distkge.train(graph, folder, **QUICK), [("e1", "r0", "e2")]
    before, score, calls = run.score(triples), prediction.score, []

    def overtaken(*arguments):
        calls.append(len(calls) or distkge.train(graph, folder, epochs=6))
        return score(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(prediction, "score", overtaken)
        during = distkge.load(folder).score(triples)  # a first call, which reads from the folder
    assert run.score(triples) != before and during == (before if has_locks else run.score(triples))
    distkge.train(graph, folder)
    assert len((run.folder / "snapshots").children()) == len(named_snapshots(run))


def named_snapshots(run):
    return {run.stored.checkpoint[role]["folder"] for role in ("latest", "best")}


@pytest.mark.parametrize("root", ["{}", "memory://{}", "file://{}"])
def test_colons_are_part_of_a_name(graph, tmp_path, root):
    for seed, kind in enumerate(["Disease", "Drug"]):
        distkge.train(graph, f"{root.format(tmp_path)}/Gene::{kind}", **QUICK, seed=seed)
    assert Location.of(root.format(tmp_path)).children() == ["Gene::Disease", "Gene::Drug"]


def test_a_run_may_have_the_name_of_its_graph(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = {**QUICK, "epochs": 1, "batch_size": 4096, "eval_every": 0}
    for out in "demo", "demo", "other":
        distkge.train("demo", out, **small)
    assert_same_model("demo", "other")


def test_options_left_out_on_resume_keep_their_values(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tsv(tmp_path / "edges.tsv", random_graph(30, 2, 200))
    learnt = {"local_negatives": True, "negative_pool": 5, "delay": True}
    distkge.train("edges.tsv", "a", **QUICK, holdout=0.2, **learnt)
    run = distkge.train("edges.tsv", "a", epochs=3)
    assert learnt.items() <= run.info()["options"].items() and len(run.metrics()) == 3
    with pytest.raises(UserError, match="--negative-pool 5, which cannot change to 6"):
        distkge.train("edges.tsv", "a", negative_pool=6)
    with pytest.raises(UserError, match="other input or import options"):
        distkge.train("edges.tsv", "a", holdout=0.3)
    distkge.train("edges.tsv", "b", init_from="a", epochs=1)
    assert len(distkge.train("edges.tsv", "b", init_from="./a/", epochs=2).metrics()) == 2


def test_a_warm_start_keeps_what_was_tuned(graph, tmp_path):
    tuned = {"regularization": 0.123, "dropout": 0.2, "negatives": 9, "chunk_size": 7}
    distkge.train(graph, tmp_path / "a", **QUICK | tuned)
    run = distkge.train(graph, tmp_path / "b", init_from=tmp_path / "a", epochs=1)
    assert tuned.items() <= run.info()["options"].items()


class Strict(ArrowFSWrapper):
    """Like hdfs:// it has no commit, and like sftp:// it takes no keyword that it does not know."""

    protocol = "strict"

    def __init__(self):
        super().__init__(pyarrow.fs.LocalFileSystem())

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("strict://")

    def unstrip_protocol(self, name):
        return f"strict://{name}"


def test_a_file_system_with_no_commit(graph, tmp_path):
    fsspec.register_implementation("strict", Strict, clobber=True)
    run = distkge.train(graph, f"strict://{tmp_path}/run", **QUICK)
    for partitions in 3, 2:
        run.export(f"strict://{tmp_path}/export", partitions=partitions)
    assert run.evaluate() == distkge.load(tmp_path / "run").evaluate()
    assert len(list((tmp_path / "export/entities").iterdir())) == 2
    assert len(list((tmp_path / "run/snapshots").iterdir())) == len(named_snapshots(run))
    assert sorted(os.listdir(tmp_path / "export")) == [
        ".distkge",
        "entities",
        "model.json",
        "relations.parquet",
    ]


def test_readers_and_a_running_job_under_fire(graph):
    out, _ = finish(
        start(
            sys.executable,
            "-m",
            "benchmarks.readers",
            graph,
            "--calls",
            60,
            cwd=FORMAT_1.parents[2],
        )
    )
    assert "0 errors, 0 mixed answers, 0 broken exports" in out


@pytest.mark.parametrize(("code", "kind"), [(errno.ESTALE, OSError), (errno.ENOENT, UserError)])
def test_a_passing_fault_of_storage_is_no_mistake_of_the_user(tmp_path, monkeypatch, code, kind):
    def fail(path):
        raise OSError(code, os.strerror(code))

    dataset = distkge.prepare([("a", "r", "b")], tmp_path)
    monkeypatch.setattr(pa, "OSFile", fail)
    with pytest.raises(kind, match=os.strerror(code)):
        dataset.triples("train")
