"""Good manners in someone else's process, log and control group."""

import logging
import os
import sys

import numba
import pytest
import torch
from graphs import PYTHON, QUICK, TORCHRUN, assert_same_model, cli, finish, flags, start

import distkge
from distkge.parallel.launch import STORE_FILE
from distkge.support import console, machine


def test_forked_children_can_predict(graph, tmp_path):
    code = """
import multiprocessing, sys, torch, distkge
run = distkge.train(sys.argv[1], sys.argv[2], dim=8, epochs=1, threads=2, device="cpu")
torch.set_num_threads(2)
torch.ones(1000, 1000).exp().sum()
def best(name): return run.predict(head=name, relation="r0")
mine = [best("e1"), best("e2")]
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map_async(best, ["e1", "e2"]).get(200) == mine
"""
    finish(start(sys.executable, "-c", code, graph, tmp_path))


def test_the_callers_settings_change_nothing_and_are_left_alone(graph, tmp_path, monkeypatch):
    expected = distkge.train(graph, tmp_path / "usual", **QUICK, partitions=4).evaluate()
    monkeypatch.setenv("HOME", str(tmp_path))

    def settings():
        threads = numba.get_num_threads(), torch.get_num_threads()
        return threads, torch.get_default_dtype(), torch.get_rng_state().tolist()

    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
            before = settings()
            run = distkge.train(graph, tmp_path / "odd", **QUICK, partitions=4, scratch="~")
            assert run.evaluate() == expected and run.neighbors("e1") and settings() == before
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_model(tmp_path / "usual", tmp_path / "odd")


def test_closed_streams(graph, tmp_path):
    train = *PYTHON, "train", graph, "--out", tmp_path, *flags(**QUICK)
    finish(start("sh", "-c", '"$@" >&- 2>&-', "sh", *train))
    assert len(distkge.load(tmp_path).metrics()) == 2


def test_a_log_gets_plain_lines(graph, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(console, "LINE_SECONDS", 0)
    distkge.train("demo", tmp_path, **{**QUICK, "batch_size": 4096})
    said = capsys.readouterr().err
    assert "edges, 100%\n" in said and not set("\r\x1b[") & set(said)


def test_messages_go_through_logging_once_and_quiet_ends_them(graph, tmp_path, capsys, caplog):
    caplog.set_level(logging.INFO, "distkge")
    command = "train", graph, *flags(**QUICK), "--out"
    assert cli(capsys, *command, tmp_path / "a", "--quiet") == (0, "", "")
    assert cli(capsys, "export", tmp_path / "a", "--out", tmp_path / "x", "-q") == (0, "", "")
    assert not caplog.messages
    console.LOG.addHandler(handler := logging.StreamHandler())
    try:
        said = cli(capsys, *command, tmp_path / "b")[2]
    finally:
        console.LOG.removeHandler(handler)
    assert said.splitlines() == caplog.messages and "epoch 2/2" in said


def test_a_changed_callee_or_constant_is_compiled_again(tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/top.py").write_text(
        "from distkge.support.jit import kernel\n"
        "from own.inner import callee\nfrom own.facts import FACT\n"
        "@kernel('i8(i8)')\ndef top(x): return callee(x) + FACT\n"
    )
    found = []
    for factor, fact in (2, 1), (2, 1), (3, 1), (3, 5):
        inner = (
            f"from distkge.support.jit import inline\n@inline\ndef callee(x): return {factor} * x\n"
        )
        (tmp_path / "own/inner.py").write_text(inner)
        (tmp_path / "own/facts.py").write_text(f"FACT = {fact}")
        out, err = finish(
            start(sys.executable, "-Bc", "from own.top import top; print(top(10))", cwd=tmp_path)
        )
        found.append((int(out), "compiling kernels" in err))
    assert found == [(21, True), (21, False), (31, True), (35, True)]
    assert len(list(tmp_path.rglob("*.nbi"))) == 1


@pytest.mark.parametrize(
    ("line", "files", "cores", "memory"),
    [
        ("0::/job", {"job/cpu.max": "50000 100000", "job/memory.max": "max"}, 1, None),
        (
            "3:cpu,cpuacct:/job",
            {"cpu,cpuacct/job/cpu.cfs_quota_us": "100", "cpu,cpuacct/job/cpu.cfs_period_us": "100"},
            1,
            None,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8, None),
        ("0::/a/b", {"a/memory.high": "900", "a/b/memory.max": "1000"}, 8, 900),
        (
            "0::/",
            {
                "memory.max": "1000",
                "memory.current": "700",
                "memory.stat": "anon 400\ninactive_file 300",
            },
            8,
            600,
        ),
        (
            "4:memory:/",
            {"memory/memory.limit_in_bytes": "1000", "memory/memory.usage_in_bytes": "250"},
            8,
            750,
        ),
    ],
)
def test_control_groups(tmp_path, monkeypatch, line, files, cores, memory):
    for name, text in {**files, "self": line}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "PROC", tmp_path / "self")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    assert machine.cores() == cores
    assert machine.free_memory() == memory if memory else machine.free_memory() > 10**6


SHARE = """
import torch, distkge.parallel.join as j, distkge.options as o
j.cores = lambda: 8
with j.join(o.JobOptions(device="cpu")) as group:
    if not group.rank: print(group.local_size, torch.get_num_threads())
"""


def test_ranks_with_no_launcher_share_their_host(tmp_path):
    job = {"WORLD_SIZE": "2", STORE_FILE: str(tmp_path / "store"), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [start(sys.executable, "-c", SHARE, env=os.environ | job | {"RANK": x}) for x in "01"]
    assert [finish(rank)[0][:1] for rank in ranks] == ["2", ""]


@pytest.mark.parametrize(("given", "threads"), [({}, 4), ({"OMP_NUM_THREADS": "1"}, 1)])
def test_a_users_thread_count_holds_under_torchrun(tmp_path, given, threads):
    (tmp_path / "share.py").write_text(SHARE)
    environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"} | given
    job = start(
        *TORCHRUN, "--standalone", "--nproc-per-node", 2, tmp_path / "share.py", env=environment
    )
    assert finish(job)[0] == f"2 {threads}\n"


def test_a_rank_with_no_address_to_meet_at(graph, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RANK", "0"), monkeypatch.setenv("WORLD_SIZE", "2")
    status, _, err = cli(capsys, "train", graph, "--out", tmp_path)
    assert status == 2 and "MASTER_ADDR is not" in err
