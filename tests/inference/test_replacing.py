"""An earlier export stays until the next is whole, and only what it lists is ever deleted."""

import errno
import os
import signal
import sys

import pytest
from graphs import QUICK, cli, finish, start

import distkge
from benchmarks.readers import is_whole
from distkge.outputs import formats
from distkge.outputs.replacing import Replacement


@pytest.fixture(params=["exchanged", "moved"])
def out(request, tmp_path, monkeypatch):
    if request.param == "moved":
        monkeypatch.setattr(Replacement, "_exchange", lambda *_: False)
    return tmp_path / "out"


def everything(folder):
    return {str(x.relative_to(folder)): x.is_file() and x.read_bytes() for x in folder.rglob("*")}


def test_a_full_disk_leaves_the_earlier_export(trained, out, monkeypatch):
    trained.export(out)
    before = everything(out.parent)

    def full(part, file):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(formats, "_raw", full)
    with pytest.raises(OSError, match="No space"):
        trained.export(out, "npy")
    assert everything(out.parent) == before


@pytest.mark.parametrize("blow", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_the_earlier_export_and_drafts_are_cleared(trained, tmp_path, blow):
    trained.export(tmp_path / "out")
    before = everything(tmp_path)
    code = "import os, sys, time, distkge.cli as c, distkge.outputs.formats as f\n"
    code += f"blows = iter([{blow.value}])  # one in all, though each file gets here\n"
    code += "f._raw = lambda *_: (time.sleep(1), os.kill(os.getpid(), next(blows, 0)))\n"
    code += "sys.exit(c.main(sys.argv[1:]))"
    command = "export", trained.folder, "--out", tmp_path / "out", "--format", "npy"
    finish(start(sys.executable, "-c", code, *command), 143 if blow == signal.SIGTERM else -9)
    assert is_whole(tmp_path / "out") and (everything(tmp_path) == before) == (
        blow == signal.SIGTERM
    )
    trained.export(tmp_path / "out")
    assert everything(tmp_path) == before


def test_a_users_files_stay(trained, out):
    trained.export(out)
    mine = {name: name.encode() for name in ("entities.txt", "entities/part-00007.parquet")}
    for name, content in mine.items():
        (out / name).write_bytes(content)
    trained.export(out, "npy")
    with pytest.raises(distkge.UserError, match=r"entities\.txt is in the way"):
        trained.export(out, "word2vec")
    found = everything(out)
    assert mine.items() < found.items() and "entities.npy" in found
    assert "entities/part-00000.parquet" not in found and os.listdir(out.parent) == ["out"]


def test_another_runs_export_is_replaced_on_request(graph, trained, out, tmp_path_factory, capsys):
    trained.export(out)
    other = distkge.train(graph, tmp_path_factory.mktemp("other"), **QUICK)
    command = "export", other.folder, "--out", out, "--format", "npy"
    assert "give --replace" in cli(capsys, *command)[2]
    assert cli(capsys, *command, "--replace")[0] == 0
    assert is_whole(out) and not (out / "entities").exists()
    assert other.stored.manifest["id"] in (out / "model.json").read_text()


def test_an_export_into_the_working_folder(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained.export("."), trained.export(".", "tsv")
    assert os.path.exists("entities.tsv") and is_whole(tmp_path)


def test_the_draft_of_a_killed_report_is_cleared(trained, tmp_path):
    (tmp_path / f".report.html.{'0' * 32}.tmp").write_text("half")
    trained.report(tmp_path / "report.html")
    assert os.listdir(tmp_path) == ["report.html"]
