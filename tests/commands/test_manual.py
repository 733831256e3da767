"""The examples of the README and the docs, and the package as users install it."""

import os
import re
import sys
import venv
from pathlib import Path

import pytest
from graphs import PYTHON, QUICK, finish, flags, start

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """Blocks marked sh or python are run. Other blocks need a cluster, a network or hours."""
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    settings = {"cwd": tmp_path, "env": {**os.environ, "PATH": path, "OMP_WAIT_POLICY": "passive"}}
    for language, code in examples(page):
        if named := re.match(r"# (\w+\.py)\n", code):
            (tmp_path / named[1]).write_text(code)
        else:
            program = ["bash", "-e"] if language == "sh" else [sys.executable]
            finish(start(*program, "-c", code, **settings))
    assert list(tmp_path.rglob("dataset.json"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [title.lower().replace(" ", "-") for title in titles]


def test_the_wheel_works_outside_the_checkout_with_no_writable_cache(tmp_path):
    """Its dependencies are borrowed from this environment."""
    build = "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path
    finish(start(sys.executable, *build, cwd=ROOT))
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    install = "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", "--no-compile"
    finish(start(sys.executable, *install, *tmp_path.glob("*.whl")))
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(str(Path(pytest.__file__).parents[1]))
    for folder in {file.parent for file in (packages / "distkge").rglob("*.py")}:
        (folder / "__pycache__").touch()  # a file in its way stops even root
    blocked = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), "/dev/null/nowhere")

    def distkge(*words):
        program = tmp_path / "env/bin/distkge"
        return finish(start(program, *words, cwd=tmp_path, env={**os.environ, **blocked}))[0]

    small = "--recipe", "complex-wn18rr-small", "--dim", 8, "--epochs", 1, "--device", "cpu"
    distkge("train", "demo", "--out", "run", "--workers", 2, *small)
    assert (
        distkge("predict", "run", "--head", "Opal County", "--relation", "borders").count("\n")
        == 10
    )
    distkge("export", "run", "--out", "export")
    assert (tmp_path / "export/model.json").exists() and not list(tmp_path.rglob("*.nbi"))


def test_a_second_run_compiles_no_kernel(graph, tmp_path):
    environment = {**os.environ, "NUMBA_DEBUG_CACHE": "1"}
    for name in "0", "1":
        environment["PYTHONHASHSEED"] = name
        train = "train", graph, "--out", tmp_path / name, *flags(**QUICK)
        log, _ = finish(start(*PYTHON, *train, env=environment))
    assert "data loaded from" in log and "data saved to" not in log
