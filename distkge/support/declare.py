"""Options declared once, as dataclass fields, for the command line, TOML and Python."""

import dataclasses
import difflib
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from distkge.support.errors import UserError

T = TypeVar("T")


def option(
    default: Any,
    text: str,
    *,
    choices: Sequence[str] = (),
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    bare: str = "",
    word: str = "",
    rule: str = "",
) -> Any:
    """A field of type bool, int, float, str or tuple[str, ...] (a flag that may be repeated).

    `bare` is the value of a flag that is given none, and `word` stands for the value in --help.
    `rule` says there how a default is chosen.
    """
    limits = {
        "bare": bare,
        "word": word,
        "rule": rule,
        "choices": choices,
        "least": least,
        "above": above,
        "most": most,
    }
    return dataclasses.field(default=default, metadata={"help": text, **limits})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def kinds(field: dataclasses.Field) -> tuple[Any, ...]:
    """The types that a field takes, besides None."""
    union = typing.get_args(field.type) if isinstance(field.type, types.UnionType) else [field.type]
    return tuple(typing.get_origin(kind) or kind for kind in union if kind is not types.NoneType)


def suggestion(word: str, known: Sequence[str], likeness: float = 0.6) -> str:
    by_case = [name for name in known if name.lower() == word.lower()]
    close = by_case[:3] or difflib.get_close_matches(word, known, 3, likeness)
    return f"; did you mean {' or '.join(map(repr, close))}?" if close else ""


def split_options(values: Mapping[str, Any], *classes: Any) -> list[dict[str, Any]]:
    """Check the values, and give each class those that it declares. None stands for the default."""
    declared = [{field.name: field for field in dataclasses.fields(one)} for one in classes]
    names = [name for fields in declared for name in fields]
    for name in values:
        if name not in names:
            raise UserError(f"there is no option {name!r}{suggestion(name, names)}")
    return [
        {k: _check(fields[k], v) for k, v in values.items() if k in fields and v is not None}
        for fields in declared
    ]


def build(options: type[T], values: Mapping[str, Any]) -> T:
    return options(**split_options(values, options)[0])


def _check(field: dataclasses.Field, value: Any) -> Any:
    allowed, name, limits = kinds(field), flag(field.name), field.metadata
    if field.metadata["bare"] and isinstance(value, bool):
        value = [field.metadata["bare"]] * value
    if tuple in allowed and isinstance(value, str | list):
        value = (value,) if isinstance(value, str) else tuple(value)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):  # NumPy's numbers too
        value = int(value) if isinstance(value, numbers.Integral) else float(value)
    if float in allowed and type(value) is int:
        value = float(value)
    if not isinstance(value, allowed) or (isinstance(value, bool) and bool not in allowed):
        raise UserError(f"{name} takes a value of type {allowed[0].__name__}, not {value!r}")
    if isinstance(value, str) and limits["choices"] and value not in limits["choices"]:
        words = ["a number"] * (int in allowed) + list(limits["choices"])
        raise UserError(f"{name} takes one of: {', '.join(words)}; not {value!r}")
    if isinstance(value, int | float):
        if not math.isfinite(value):
            raise UserError(f"{name} must be a finite number, not {value}")
        if limits["least"] is not None and value < limits["least"]:
            raise UserError(f"{name} must be at least {limits['least']}, not {value}")
        if limits["above"] is not None and value <= limits["above"]:
            raise UserError(f"{name} must be above {limits['above']}, not {value}")
        if limits["most"] is not None and value > limits["most"]:
            raise UserError(f"{name} must be at most {limits['most']}, not {value}")
    return value


def parse_size(text: str) -> int:
    """The bytes in a --memory value such as 4GB or 512 MiB."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt])(i?)b?", text.strip().lower())
    if not found:
        raise UserError(f"--memory takes a size with a unit, such as 4GB or 512MB, not {text!r}")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** ("kmgt".index(found[2]) + 1))


def parse_bandwidth(text: str) -> float:
    """The bytes a second in a --link value such as 25Gbit or 100 Mbit/s."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt])(bit(/s)?|bps)", text.strip().lower())
    if not found or not float(found[1]):
        raise UserError(f"--link takes a rate in bits, such as 25Gbit or 500Mbit, not {text!r}")
    return float(found[1]) * 1000 ** ("kmgt".index(found[2]) + 1) / 8
