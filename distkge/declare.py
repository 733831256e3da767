"""Options declared once, as dataclass fields, for the command line, TOML and Python."""

import dataclasses
import difflib
import math
import re
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from distkge.errors import UserError

T = TypeVar("T")


def option(
    default: Any,
    text: str,
    *,
    choices: Sequence[str] = (),
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
) -> Any:
    """A field of type bool, int, float, str or tuple[str, ...] (a flag that may be repeated)."""
    limits = {"choices": choices, "least": least, "above": above, "most": most}
    return dataclasses.field(default=default, metadata={"help": text, **limits})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def kinds(field: dataclasses.Field) -> tuple[Any, ...]:
    """The types that a field takes, besides None."""
    union = typing.get_args(field.type) if isinstance(field.type, types.UnionType) else [field.type]
    return tuple(typing.get_origin(kind) or kind for kind in union if kind is not types.NoneType)


def suggestion(word: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(word, known, n=3)
    return f"; did you mean {' or '.join(map(repr, close))}?" if close else ""


def build(options: type[T], values: Mapping[str, Any]) -> T:
    """Check the values against their declarations. None stands for the default."""
    fields = {field.name: field for field in dataclasses.fields(options)}  # type: ignore[arg-type]
    checked = {}
    for key, value in values.items():
        name = key.replace("-", "_")
        if name not in fields:
            raise UserError(f"there is no option {key!r}{suggestion(name, list(fields))}")
        if value is not None:
            checked[name] = _check(fields[name], value)
    return options(**checked)


def _check(field: dataclasses.Field, value: Any) -> Any:
    allowed, name, limits = kinds(field), flag(field.name), field.metadata
    if tuple in allowed and isinstance(value, str | list):
        value = (value,) if isinstance(value, str) else tuple(value)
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
