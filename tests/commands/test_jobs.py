"""Jobs of several real processes: torchrun, --workers, signals and lost peers."""

import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
from graphs import (
    PYTHON,
    QUICK,
    TORCHRUN,
    assert_same_model,
    finish,
    flags,
    random_graph,
    start,
    wait_for,
    write_tsv,
)

import distkge
from benchmarks.soak import soak
from distkge.options import JobOptions
from distkge.parallel.join import join
from distkge.parallel.launch import STORE_FILE, launch
from distkge.support.errors import UserError

LONG = {**QUICK, "epochs": 100_000, "eval_every": 0, "lr_decay": "none"}


def has_trained(run):
    file = run / "metrics.jsonl"
    return lambda: file.exists() and file.read_text()


def ranks(tmp_path, commands):
    """Ranks with no launcher that would clean up after them."""
    job = {"WORLD_SIZE": str(len(commands)), STORE_FILE: str(tmp_path / "store")}
    job |= {"GLOO_SOCKET_IFNAME": "lo"}
    return [
        start(*PYTHON, *command, env={**os.environ, **job, "RANK": str(rank)})
        for rank, command in enumerate(commands)
    ]


def test_an_interrupted_job_equals_an_undisturbed_one_under_torchrun(tmp_path):
    file = write_tsv(tmp_path / "edges.tsv", random_graph(61, 4, 900))
    options = flags(
        **{**QUICK, "epochs": 12, "batch_size": 16}, delay=True, overlap=True, patience=0
    )
    train = "train", file, *options, "--out"
    torchrun = *TORCHRUN, "--standalone", "--nproc-per-node", 2, "-m", "distkge"
    finish(start(*torchrun, *train, tmp_path / "whole"))

    job = start(*PYTHON, *train, tmp_path / "cut", "--workers", 2)
    wait_for(has_trained(tmp_path / "cut"), job)
    job.send_signal(signal.SIGINT)
    assert "the same command resumes" in finish(job, 130)[1]
    assert "resuming" in finish(start(*PYTHON, *train, tmp_path / "cut", "--workers", 2))[1]
    assert_same_model(tmp_path / "whole", tmp_path / "cut")

    out, _ = finish(start(*torchrun, "eval", tmp_path / "whole", "--json"))
    assert json.loads(out) == distkge.load(tmp_path / "whole").evaluate()


def test_a_script_under_torchrun_trains_its_own_model(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, distkge\n"
        "from distkge.models import Model\n"
        "class Sum(Model):\n"
        "    def query(self, head, relation): return head + relation\n"
        "edges = [(f'e{i}', 'r', f'e{(i * j) % 30}') for i in range(30) for j in range(9)]\n"
        "run = distkge.train(edges, sys.argv[1] + '/run', model=Sum, epochs=2, device='cpu')\n"
        "assert run.evaluate(together=True) == run.evaluate()\n"
        "run.export(sys.argv[1] + '/export', together=True)\n"
    )
    finish(start(*TORCHRUN, "--standalone", "--nproc-per-node", 2, script, tmp_path))
    assert len(list((tmp_path / "export/entities").iterdir())) == 4
    with pytest.raises(distkge.UserError, match=r"--model FILE\.py:Sum"):
        distkge.load(tmp_path / "run").evaluate()


def test_python_starts_workers_for_triples_in_memory(tmp_path):
    """With fewer entities than partitions, and from a main module that is no file."""
    code = "import sys, distkge\nedges = [('a', 'r', 'b'), ('b', 'r', 'c')]\n"
    code += "run = distkge.train(edges, sys.argv[1], workers=3, dim=4, epochs=2, device='cpu')\n"
    code += "print(len(run.predict(head='a', relation='r')))"
    assert finish(start(sys.executable, "-c", code, tmp_path / "run"))[0] == "1\n"


def test_a_loss_that_is_not_finite_stops_every_rank(graph, tmp_path):
    command = "train", graph, "--out", tmp_path / "run", *flags(**LONG, lr=1e30, optimizer="sgd")
    for rank in ranks(tmp_path, [command] * 2):
        assert "error: the loss is no longer finite" in finish(rank, 1)[1]
    assert not list((tmp_path / "run").rglob("*.safetensors"))


@pytest.mark.parametrize("fault", ["options", "folder", "input"])
def test_ranks_that_cannot_start_all_say_why(graph, tmp_path, fault):
    data = write_tsv(tmp_path / "bad.tsv", [("a", "r", "b"), ("c",)]) if fault == "input" else graph
    first = "train", data, "--out", tmp_path / "run", *flags(**QUICK)
    extra, cause = {
        "options": (["--seed", 3], "disagree on --seed: unset on rank 0, 3 on rank 1"),
        "folder": (["--out", tmp_path / "elsewhere"], "rank 1 does not see"),
        "input": ([], "bad.tsv, line 2"),
    }[fault]
    for rank in ranks(tmp_path, [first, (*first, *extra)]):
        assert cause in finish(rank, 2)[1]


def gloo_threads():
    names = (task / "comm" for task in Path("/proc/self/task").iterdir())
    return sum(name.read_text() == "pt_gloo_runloop\n" for name in names)


def fail_twice():
    """The threads in a job, and while each failure is being handled."""
    counts = []
    for _ in range(2):
        with pytest.raises(UserError) as _failure, join(JobOptions(device="cpu")) as group:
            counts.append(gloo_threads())
            group.on_rank_zero(lambda: distkge.load("nowhere"))
        counts.append(gloo_threads())
    return counts


def test_a_failed_job_ends_the_threads_that_could_abort_its_exit():
    during, after, *again = launch(f"{__name__}:fail_twice", {}, 2)
    assert after == during / 3 > 0  # the default group stays, and never has work
    assert again == [during, after]


@pytest.mark.parametrize(
    ("blow", "cause"), [(signal.SIGKILL, "is gone"), (signal.SIGSTOP, "has been silent")]
)
def test_a_lost_peer_is_named(graph, tmp_path, blow, cause):
    command = "train", graph, "--out", tmp_path / "run", *flags(**LONG, peer_timeout=6)
    *others, victim = job = ranks(tmp_path, [command] * 3)
    try:
        wait_for(has_trained(tmp_path / "run"), victim)
        victim.send_signal(blow)
        for rank in others:
            message = finish(rank, 1)[1].splitlines()[-1]
            assert message.startswith("error: rank 2 on ") and cause in message
    finally:
        for rank in job:
            rank.kill()
        victim.communicate()


def test_a_run_has_one_job_and_workers_go_with_their_parent(graph, tmp_path, monkeypatch):
    job = start(*PYTHON, "train", graph, "--out", tmp_path / "run", *flags(**LONG, workers=2))
    try:
        wait_for(has_trained(tmp_path / "run"), job)
        workers = psutil.Process(job.pid).children()
        sockets = [link for worker in workers for link in worker.net_connections()]
        assert {link.laddr.ip for link in sockets} <= {"127.0.0.1", "::1"}
        monkeypatch.setattr("distkge.training.setup.LOCK_SECONDS", 0)
        with pytest.raises(distkge.UserError, match="another job is training"):
            distkge.train(graph, tmp_path / "run", **LONG)
    finally:
        job.kill()
    job.communicate(timeout=30)  # the workers hold its pipes until they end
    assert len(workers) == 2


def test_a_killed_job_resumes_on_other_workers(graph):
    options = flags(dim=16, batch_size=8, negatives=16, patience=0, device="cpu")
    calm, troubled = soak(str(graph), options, kills=2, epochs=40, seed=1)
    assert calm > 0.3 and troubled == pytest.approx(calm, abs=0.1)  # on 80 test triples
