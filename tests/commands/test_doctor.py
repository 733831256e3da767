import json
import os

import pytest
from graphs import PYTHON, cli, finish, functions_of, start

import distkge
from distkge.doctor.comparisons import cases
from distkge.kernels import cpu
from distkge.parallel.launch import STORE_FILE


def test_the_version(capsys):
    with pytest.raises(SystemExit):
        cli(capsys, "--version")
    assert capsys.readouterr().out == f"distkge {distkge.__version__}\n"


def test_every_kernel_has_a_case():
    assert {case.name for case in cases()} == functions_of(cpu) - {"fuses_softmax"}


def test_a_sound_machine_passes(capsys, tmp_path):
    status, out, _ = cli(capsys, "doctor", "--out", tmp_path)
    first, *checks, last = out.splitlines()
    assert status == 0 and "torch" in first and "edges/s" in out
    assert all(line.startswith("ok ") for line in checks) and last.endswith("checks passed")
    assert not list(tmp_path.iterdir())


def test_a_wrong_kernel_is_named(capsys, monkeypatch):
    cubes = cpu.cubes
    monkeypatch.setattr(cpu, "cubes", lambda *arguments: 1.01 * cubes(*arguments))
    status, out, err = cli(capsys, "doctor", "--json", "--device", "cpu")
    report = json.loads(out)
    assert (status, report["ok"]) == (1, False) and "kernel cubes" in err
    assert [check["name"] for check in report["checks"] if not check["ok"]] == ["cpu: kernel cubes"]


def test_a_rank_that_cannot_see_the_folder_is_named(tmp_path):
    job = {"WORLD_SIZE": "2", STORE_FILE: str(tmp_path / "store"), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = []
    for rank in "01":  # the same relative path leads to different folders
        (tmp_path / rank).mkdir()
        command = *PYTHON, "doctor", "--json", "--out", "shared", "--device", "cpu", "--threads", 1
        ranks.append(start(*command, cwd=tmp_path / rank, env={**os.environ, **job, "RANK": rank}))
    checks = {one["name"]: one for one in json.loads(finish(ranks[0], 1)[0])["checks"]}
    assert finish(ranks[1], 1)[0] == ""
    assert [name for name, check in checks.items() if not check["ok"]] == ["storage"]
    assert "rank 1 does not see" in checks["storage"]["detail"]
    assert "GB/s" in checks["all-to-all of cpu tensors"]["detail"] and "demo on 2 ranks" in checks
