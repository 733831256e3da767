"""A user's mistake gets one line that names its cause, and status 2."""

import sys

import pytest
from graphs import QUICK, cli, cli_json, finish, flags, random_graph, start, write_tsv

import distkge


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistakes")
    write_tsv(folder / "good.tsv", random_graph(20, 2, 200))
    write_tsv(folder / "bad.tsv", [("a", "r", "b"), ("c", "d"), ("e", "r", "f")])
    write_tsv(folder / "theirs/precious.txt", [("keep",)])
    (folder / "typo.toml").write_text("epocs = 3")
    (folder / "broken.toml").write_text("epochs = ")
    (folder / "empty.py").write_text("")
    distkge.train(folder / "good.tsv", folder / "run", **QUICK)
    return folder


TRAIN = "train good.tsv --out new"
MISTAKES = {
    "train bad.tsv --out new": "bad.tsv, line 2",
    "train missing.tsv --out new": "missing.tsv: no such file",
    "train good.tsv --out theirs": "not empty",
    "train good.tsv --out good.tsv": "is a file",
    "train good.tsv --out nosuch://bucket": "cannot open",
    "train good.tsv --out good.tsv/run": "cannot write",
    "train good.tsv": "--out",
    "train run/dataset --out new --holdout 0": "import options do not apply",
    f"{TRAIN} --dim 0": "--dim must be at least 1",
    f"{TRAIN} --dim 7": "--dim must be even",
    f"{TRAIN} --dim many": "--dim takes",
    f"{TRAIN} --lr nan": "--lr must be a finite number",
    f"{TRAIN} --negatives some": "--negatives takes",
    f"{TRAIN} --memory 4": "--memory takes a size",
    f"{TRAIN} --model complx": "did you mean 'complex'",
    f"{TRAIN} --model nofile.py:X": "no file nofile.py",
    f"{TRAIN} --model empty.py:X": "not a subclass",
    f"{TRAIN} --distance l1": "ComplEx takes no --distance",
    f"{TRAIN} --model transh --relation-prediction 1": "cannot score all relations",
    f"{TRAIN} --loss margin --negatives all": "for the softmax loss",
    f"{TRAIN} --negatives all --partitions 4": "a sampled softmax",
    f"{TRAIN} --partitions 3": "multiple of 2",
    f"{TRAIN} --partitions 4 --scratch nowhere": "not a local folder",
    f"{TRAIN} --freeze": "--init-from",
    f"{TRAIN} --init-from theirs": "not a finished distkge run",
    f"{TRAIN} --recipe rotate-fb15k": "did you mean 'rotate-fb15k-237'",
    f"{TRAIN} --config typo.toml": "did you mean 'epochs'",
    f"{TRAIN} --config broken.toml": "broken.toml",
    f"{TRAIN} --frobnicate": "--frobnicate",
    "train good.tsv --out new --target-relation x": "it has 'r0', 'r1'",
    "patterns run/dataset --holdout 0.5": "import options do not apply",
    "bench run/dataset --quiet --dim 0": "--dim must be",
    "eval run --columns 1,2,3": "none are given",
    "eval run --split valid --triples good.tsv": "not both",
    "predict run --head e1 --relation r0 --candidates empty.py": "no names",
    "eval run/dataset": "is a distkge dataset, and no run",
    "eval theirs": "not a finished distkge run",
    "eval run --typed": "no types",
    "export run --out theirs": "not empty",
    "export run --out exported --format xlsx": "--format takes",
    "info theirs": "neither",
    "predict run --head e1": "--relation",
    "predict run --head e1 --relation r0 --top 0": "--top",
    "predict run --queries good.tsv": "needs one ?",
    "score run bad.tsv": "line 2",
    "neighbors run e100": "did you mean 'e10'",
    "bench --edges 0": "edges must be",
}


@pytest.mark.parametrize(("command", "cause"), MISTAKES.items())
def test_a_mistake_is_named(folder, monkeypatch, capsys, command, cause):
    monkeypatch.chdir(folder)
    status, out, err = cli(capsys, *command.split())
    assert (status, out) == (2, "")
    assert err.splitlines()[-1].startswith("error: ") and cause in err.splitlines()[-1]
    assert [file.name for file in (folder / "theirs").iterdir()] == ["precious.txt"]


def test_flags_win_over_a_config_and_that_over_a_recipe(graph, tmp_path, capsys):
    (tmp_path / "options.toml").write_text("dim = 12\nbatch-size = 50\nepochs = 9\n")
    sources = "--recipe", "rotate-fb15k-237", "--config", tmp_path / "options.toml"
    assert cli(capsys, "train", graph, "--out", tmp_path / "run", *sources, "--epochs", 1)[0] == 0
    options = cli_json(capsys, "info", tmp_path / "run")["options"]
    assert [options[k] for k in ("model", "dim", "batch_size", "epochs")] == ["rotate", 12, 50, 1]


def test_json_has_the_fixed_keys(folder, capsys):
    sizes = {"entities", "relations", "train", "valid", "test"}
    assert sizes == cli_json(capsys, "info", folder / "run/dataset").keys()
    assert sizes < cli_json(capsys, "info", folder / "run").keys()
    scores = {"mrr", "mean_rank", "hits@1", "hits@3", "hits@10", "triples"}
    assert (
        scores | {"split", "candidates", "filter", "standard_error"}
        == cli_json(capsys, "eval", folder / "run").keys()
    )
    for found in cli_json(capsys, "patterns", "demo")[:3]:
        assert {"pattern", "relations", "support", "confidence"} < found.keys()


def test_bench_counts_whole_epochs(capsys):
    shape = flags(entities=500, relations=3, edges=4000, **QUICK)
    found = cli_json(capsys, "bench", *shape)
    assert found["edges_per_second"] * found["seconds_per_epoch"] == pytest.approx(4000)
    assert set(found["seconds"]) == {
        "reading",
        "sampling",
        "compute",
        "exchange",
        "swapping",
        "waiting",
    }
    assert found["bytes_sent_per_epoch"] == 0 < found["peak_host_bytes"]


def test_help_imports_nothing_heavy():
    code = "import sys, contextlib, distkge.cli as c\n"
    code += "with contextlib.suppress(SystemExit): c.main(['train', '--help'])\n"
    code += "assert not {'torch', 'numba', 'numpy', 'pyarrow', 'fsspec'} & set(sys.modules)"
    assert "--batch-size" in finish(start(sys.executable, "-c", code))[0]
