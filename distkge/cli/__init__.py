"""The command line: a thin layer over the Python interface. Heavy imports wait for a command."""

import os
import signal
import sys
from collections.abc import Sequence

from distkge import __version__
from distkge.cli import bench, doctor, making, using
from distkge.cli.flags import Parser
from distkge.errors import Interrupted, TrainingError, UserError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(prog="distkge", description="Train knowledge-graph embeddings, and use them.")
    parser.add_argument("--version", action="version", version=f"distkge {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in making, using, bench, doctor:
        module.add_commands(commands)
    try:
        values = vars(parser.parse_args(arguments))
        values.pop("command")({name: value for name, value in values.items() if value is not None})
        sys.stdout.flush()
    except BrokenPipeError:  # as in `distkge predict ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except UserError as error:
        return _fail(f"error: {error}", 2)
    except (TrainingError, OSError) as error:
        return _fail(f"error: {error}", 1)
    except Interrupted as error:
        return _fail(str(error), 128 + error.signal)
    except KeyboardInterrupt:
        return _fail("interrupted", 128 + signal.SIGINT)
    return 0


def _fail(message: str, status: int) -> int:
    sys.stderr.write(message + "\n")  # in one write, as every rank reports
    return status
