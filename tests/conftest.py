import pytest
import torch
from graphs import random_graph

import distkge


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def graph(tmp_path_factory):
    """The folder of a small prepared graph: 61 entities, so that partitions are unequal."""
    folder = tmp_path_factory.mktemp("graph") / "dataset"
    distkge.prepare(random_graph(61, 4, 900), folder, holdout=0.2)
    return folder
