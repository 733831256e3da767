"""The command line: a thin layer over the Python interface. Heavy imports wait for a command."""

import os
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext, suppress

from distkge import __version__
from distkge.cli import bench, doctor, query, train
from distkge.cli.flags import Parser
from distkge.parallel.launch import is_launched
from distkge.support.collector import spare_the_modules
from distkge.support.console import silenced
from distkge.support.declare import flag, suggestion
from distkge.support.errors import Interrupted, TrainingError, UserError
from distkge.support.signals import handling


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:
        spare_the_modules()
    parser = Parser(prog="distkge", description="Train knowledge-graph embeddings, and use them.")
    parser.add_argument("--version", action="version", version=f"distkge {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in train, query, bench, doctor:
        module.add_commands(commands)
    _fill_closed_streams()
    try:
        parsed, unknown = parser.parse_known_args(arguments)
        for word in unknown[:1]:
            close = suggestion(word, [flag(name) for name in vars(parsed)])
            raise UserError(f"unrecognized arguments: {' '.join(unknown)}{close or '; see --help'}")
        given = {k: v for k, v in vars(parsed).items() if v is not None}
        command, quiet = given.pop("command"), given.pop("quiet")
        if quiet and command in (
            train.train,
            train.tune,
            bench.bench,
        ):  # whose workers must know too
            given["quiet"] = True
        # A rank that waits for its peers would not get to a handler.
        unwinds = command is query.export or not is_launched()
        with silenced(quiet), handling(_stop) if unwinds else nullcontext():
            command(given)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `distkge predict ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except UserError as error:
        status = _fail(f"error: {error}", 2)
        if launcher := os.environ.get("DISTKGE_LAUNCHER"):  # torchrun would start the job again
            with suppress(OSError):
                os.kill(int(launcher), signal.SIGUSR1)
        return status
    except (TrainingError, OSError) as error:
        return _fail(f"error: {error}", 1)
    except Interrupted as error:
        return _fail(str(error), 128 + error.signal)
    except KeyboardInterrupt as error:
        return _fail("interrupted", 128 + (error.args[0] if error.args else signal.SIGINT))
    return 0


def _stop(number: int) -> None:
    """A signal unwinds the command, so that it clears its drafts."""
    raise KeyboardInterrupt(number)


def _fill_closed_streams() -> None:
    if sys.stdout is None:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    if sys.stderr is None:
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115


def _fail(message: str, status: int) -> int:
    with suppress(OSError):
        sys.stderr.write(message + "\n")  # in one write, as every rank reports
        sys.stderr.flush()
    return status
