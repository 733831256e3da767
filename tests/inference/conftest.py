import pytest
from graphs import QUICK, write_tsv

import distkge

# Names that formats and pages tend to garble.
ODD = ["007", "NaN", "two words", '"quoted', "=1+1", "-5", "tab\there", "line\nend", "back\\x41"]
ODD += ["Zoë 北京", "<script>alert(1)</script>", " edge ", "nbsp\xa0", "sep\u2028"]


@pytest.fixture(scope="session")
def trained(graph, tmp_path_factory):
    return distkge.train(
        graph, tmp_path_factory.mktemp("trained") / "run", **{**QUICK, "epochs": 8}
    )


@pytest.fixture(scope="session")
def odd(tmp_path_factory):
    import pyarrow as pa

    folder = tmp_path_factory.mktemp("odd") / "<b>run"
    rows = [
        (h, r, t)
        for i, h in enumerate(ODD)
        for j, t in enumerate(ODD)
        for r in ODD[-4:-2]
        if (i + j) % 3
    ]
    table = pa.table(list(zip(*rows, strict=True)), names=["head", "relation", "tail"])
    return distkge.train(table, folder, **QUICK, model="rotate")


@pytest.fixture(scope="session")
def typed(tmp_path_factory):
    """Users and items that share their numbers."""
    folder = tmp_path_factory.mktemp("typed")
    rows = [
        ("user", u, "buys", "item", i) for u in range(20) for i in range(12) if (u + i) % 3 == 0
    ]
    file = write_tsv(folder / "edges.tsv", rows)
    return distkge.train(
        file, folder / "run", **QUICK, columns="2,3,5", type_columns="1,4", holdout=0.3
    )
