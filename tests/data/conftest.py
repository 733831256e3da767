import pytest
from imported import Importer


@pytest.fixture
def load(tmp_path):
    return Importer(tmp_path)
