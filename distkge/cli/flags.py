"""Command-line flags from declared options, and printing in text or JSON."""

import argparse
import dataclasses
import json
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NoReturn

from distkge.support.console import speaks
from distkge.support.declare import flag, kinds
from distkge.support.errors import UserError


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**{"allow_abbrev": False, **settings})

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")


def command(commands: Any, name: str, run: Callable[[dict[str, Any]], None]) -> Parser:
    """A subcommand, described by its function's docstring. It gets the values that were given."""
    parser = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
    parser.set_defaults(command=run)
    parser.add_argument("-q", "--quiet", action="store_true", help="print no messages but errors")
    return parser


def add_options(
    parser: Parser,
    title: str,
    options: Any,
    only: Collection[str] = (),
    without: Collection[str] = (),
) -> None:
    group = parser.add_argument_group(title)
    for field in dataclasses.fields(options):
        if field.name in (*without, "quiet") or (only and field.name not in only):
            continue
        allowed, text, choices = kinds(field), field.metadata["help"], field.metadata["choices"]
        if rule := field.metadata["rule"] or (field.default not in (None, ()) and field.default):
            text += f" (default: {rule})"
        elif field.default is False or field.default == 0:
            text += " (default: off)" if bool in allowed else " (default: 0)"
        settings: dict[str, Any] = {"help": text.replace("%", "%%"), "default": None}
        if bool in allowed:
            settings["action"] = argparse.BooleanOptionalAction
        else:
            words = ["N"] * (int in allowed) + ["X"] * (float in allowed) + list(choices)
            settings |= {
                "type": _reader(allowed),
                "metavar": field.metadata["word"] or "|".join(words),
            }
            settings |= {"nargs": "?", "const": bare} if (bare := field.metadata["bare"]) else {}
            settings["action"] = "append" if tuple in allowed else "store"
        group.add_argument(flag(field.name), **settings)


def _reader(allowed: tuple[Any, ...]) -> Callable[[str], Any]:
    """Text that is no number stays text, for the option's own check to refuse."""

    def read(text: str) -> Any:
        for kind in {int, float} & set(allowed):
            with suppress(ValueError):
                return kind(text)
        return text

    return read


def add_json(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON value")


def show(value: Any, as_json: bool, text: str | None = None) -> None:
    """Print a result on stdout: as JSON, or as the text, or as a line for each key."""
    if speaks():
        print(json.dumps(value) if as_json else lines(value) if text is None else text, flush=True)


def lines(facts: dict[str, Any], indent: str = "") -> str:
    width, found = max(map(len, facts), default=0), []
    for name, value in facts.items():
        if isinstance(value, dict):
            found.append(f"{indent}{name}\n{lines(value, indent + '  ')}")
        elif value is not None:
            shown = f"{value:.4g}" if isinstance(value, float) else value
            found.append(f"{indent}{name:{width}}  {shown}")
    return "\n".join(found)
