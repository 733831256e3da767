"""Runs every check on every rank, and collects the results."""

import os
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from distkge.doctor import cluster
from distkge.doctor.compute import Check, device_checks, train_demo
from distkge.importing.prepare import prepare
from distkge.options import JobOptions
from distkge.parallel.devices import own_card, probe
from distkge.parallel.group import CPU, Group
from distkge.parallel.join import join
from distkge.support.console import silenced
from distkge.support.errors import TrainingError, summary
from distkge.support.storage import PathLike

Result = dict[str, Any]  # name, ok and detail


def examine(out: PathLike | None, job: JobOptions, tell: Callable[[Result], None]) -> list[Result]:
    """Collective. `tell` gets each result as it comes."""
    results: list[Result] = []

    def run(checks: Iterable[Check], group: Group, prefix: str = "") -> bool:
        first = len(results)
        for name, check in checks:
            results.append({"name": prefix + name, **_on_all_ranks(check, group)})
            tell(results[-1])
        return all(result["ok"] for result in results[first:])

    with tempfile.TemporaryDirectory(prefix="distkge-") as folder:
        with silenced():
            demo = prepare("demo", folder)
        with join(replace(job, device="cpu")) as group:
            run(device_checks(CPU, demo), group, "cpu: ")
            usable = False
            for label, card in _cards(job, group).items():
                if usable := run([("probe", partial(_probe, card))], group, label):
                    assert card
                    with torch.cuda.device(card):
                        run(device_checks(card, demo), group, label)
            if out is not None:
                run([("storage", partial(cluster.storage, out, group))], group)
        if group.size > 1:
            with join(replace(job, device="cuda" if usable else "cpu")) as group:
                together = f"demo on {group.size} ranks", partial(train_demo, demo, group)
                run([*cluster.collective_checks(group), together], group)
    return results


def _cards(job: JobOptions, group: Group) -> dict[str, torch.device | None]:
    """Alone, every card. In a job, each rank's own, or None where it has none and others do."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if job.device == "cpu" or not (group.max(count) or job.device == "cuda"):
        return {}
    if group.size > 1 or not count:
        return {
            "cuda: ": own_card(int(os.environ.get("LOCAL_RANK", group.rank))) if count else None
        }
    return {f"cuda:{index}: ": torch.device("cuda", index) for index in range(count)}


def _probe(card: torch.device | None) -> str:
    if not card:
        raise TrainingError("torch sees no GPU")
    if fault := probe(card, False):
        raise TrainingError(fault)
    facts = torch.cuda.get_device_properties(card)
    return f"{facts.name}, sm_{facts.major}{facts.minor}, {facts.total_memory / 1e9:.0f} GB"


def _on_all_ranks(check: Callable[[], str], group: Group) -> Result:
    """Rank 0's finding; or the first failure, with the ranks that share it."""
    try:
        mine = True, check()
    except Exception as error:  # whatever breaks is the finding
        mine = False, summary(error)
    everyone = group.gather(mine)
    failed = [rank for rank, (ok, _) in enumerate(everyone) if not ok]
    where = f" (on rank {', '.join(map(str, failed))})" * (0 < len(failed) < group.size)
    return {"ok": not failed, "detail": everyone[failed[0] if failed else 0][1] + where}
