"""What earlier releases stored must open, whole. The fixtures never change."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import distkge
from distkge.data.dataset import Dataset
from distkge.support.storage import Location

VERSIONS = sorted((Path(__file__).parents[1] / "fixtures").glob("format-*"))


@pytest.fixture(params=VERSIONS, ids=lambda folder: folder.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def test_a_stored_dataset_trains(stored):
    dataset = Dataset(stored / "dataset")
    assert dataset.info() == json.loads((stored / "expected.json").read_text())["info"]
    run = distkge.train(dataset, stored / "new", dim=32, epochs=60, eval_every=0)
    assert run.evaluate("train", typed=True)["mrr"] > 0.95  # chance is about 0.5


def test_a_stored_run_scores_as_it_did_and_resumes(stored):
    run, expected = distkge.load(stored / "run"), json.loads((stored / "expected.json").read_text())
    assert run.evaluate()["mrr"] == pytest.approx(expected["mrr"])
    np.testing.assert_allclose(run.score(expected["triples"]), expected["scores"], rtol=1e-5)
    if "auc" in expected:
        assert run.evaluate(false_triples=True)["auc"] == pytest.approx(expected["auc"])
    assert len(distkge.train(stored / "dataset", stored / "run", epochs=4).metrics()) == 4


def test_a_stored_export_equals_a_new_one(stored):
    manifest = json.loads((stored / "export/model.json").read_text())
    distkge.load(stored / "run").export(stored / "again")
    for name, facts in manifest["files"].items():
        assert Location.of(stored / "export" / name).describe() == facts
        read = pq.read_table if name.endswith(".parquet") else Path.read_bytes
        assert read(stored / "export" / name) == read(stored / "again" / name)
