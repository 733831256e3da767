"""The command that runs everything that awaits a card."""

import sys

from benchmarks.card import all_parts, run_parts
from benchmarks.gpu_targets import Targets


def test_parts_go_on_past_failures_and_their_tables_are_joined(tmp_path, capsys):
    def printing(row, then=""):
        return [sys.executable, "-c", f"print('| a |\\n|---|\\n| {row} |', flush=True); {then}"]

    parts = {
        "one": printing(1),
        "bad": printing(2, "exit(1)"),
        "slow": printing(3, "import time; time.sleep(60)"),
    }
    assert not run_parts(parts, tmp_path, limit=2)
    assert (tmp_path / "tables.md").read_text() == "| a |\n|---|\n| 1 |\n| 2 |\n| 3 |\n"
    assert run_parts({"one": ["false"], "bad": printing(4)}, tmp_path)
    verdicts = [line.split(" after")[0] for line in capsys.readouterr().out.splitlines()]
    assert verdicts == ["one: passed", "bad: failed", "slow: out of time", "bad: passed"]
    assert next(iter(all_parts(None, tmp_path))) == "doctor"


def test_the_parked_target_runs_at_a_small_size(tmp_path):
    rows = list(Targets("demo", tmp_path, "cpu", shrink=100_000).parked())
    assert len(rows) == 2 and all(float(seconds) >= 0 for _, seconds, _ in rows)
