"""Small graphs, and ways to run distkge on them."""

import json
import subprocess
import sys
import time

import numpy as np
import torch

from benchmarks import common
from distkge.cli import main
from distkge.store.run import RunFolder

PYTHON = [sys.executable, "-m", "distkge"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
QUICK = {"dim": 8, "epochs": 2, "batch_size": 64, "negatives": 16, "threads": 1, "device": "cpu"}


def random_graph(entities, relations, edges, seed=0):
    """Distinct triples in which a relation shifts ids by about a fixed amount."""
    random = np.random.default_rng(seed)
    heads = np.append(np.arange(entities), random.integers(entities, size=edges - entities))
    kinds = random.integers(relations, size=edges)
    tails = (heads + 7 * (kinds + 1) + random.integers(6, size=edges)) % entities
    triples = zip(heads, kinds, tails, strict=True)
    return sorted({(f"e{head}", f"r{kind}", f"e{tail}") for head, kind, tail in triples})


def write_tsv(file, triples):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join("\t".join(map(str, triple)) + "\n" for triple in triples))
    return file


def flags(**options):
    return common.flags(options)


def cli(capsys, *arguments):
    """Status, stdout and stderr of a command, run in this process."""
    capsys.readouterr()
    status = main([str(argument) for argument in arguments])
    return status, *capsys.readouterr()


def cli_json(capsys, *arguments):
    status, out, err = cli(capsys, *arguments, "--json")
    assert status == 0, err
    return json.loads(out)


def start(*command, **settings):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([str(word) for word in command], **pipes, **settings)


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out, err


def wait_for(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.01)


def tables(folder):
    """The entities and the relations of a run's model."""
    saved = (RunFolder(folder).rows(name) for name in ("entities", "relations"))
    return [rows.read(range(rows.count)) for rows in saved]


def assert_same_model(first, second):
    assert all(map(torch.equal, tables(first), tables(second)))


def functions_of(module):
    return {name for name, value in vars(module).items() if callable(value)}
