"""The `doctor` command."""

from typing import Any

from distkge.cli.flags import add_json, add_options, command, show
from distkge.options import JobOptions
from distkge.support.declare import build
from distkge.support.errors import TrainingError


def add_commands(commands: Any) -> None:
    parser = command(commands, "doctor", doctor)
    parser.add_argument("--out", metavar="FOLDER", help="check that all ranks share this storage")
    add_json(parser)
    add_options(parser, "where", JobOptions, only=["device", "threads"])


def doctor(values: dict[str, Any]) -> None:
    """Check the devices, and under torchrun the ranks, before a long job."""
    from distkge.doctor.examine import examine
    from distkge.support.versions import versions

    as_json, out = values.pop("json"), values.pop("out", None)

    def tell(result: dict[str, Any]) -> None:
        if not as_json:
            show(
                None,
                False,
                f"{'ok' if result['ok'] else 'FAILED':6} {result['name']}: {result['detail']}",
            )

    if not as_json:
        show(None, False, ", ".join(map(" ".join, versions().items())))
    checks = examine(out, build(JobOptions, values), tell)
    failed = [check["name"] for check in checks if not check["ok"]]
    report = {"ok": not failed, "versions": versions(), "checks": checks}
    show(report, as_json, f"{len(checks) - len(failed)} of {len(checks)} checks passed")
    if failed:
        raise TrainingError(f"these checks failed: {'; '.join(failed)}")
