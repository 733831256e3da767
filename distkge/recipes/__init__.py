"""Named settings for the benchmark graphs, and users' own TOML files of the same form."""

import tomllib
from pathlib import Path
from typing import Any

from distkge.support.declare import suggestion
from distkge.support.errors import UserError
from distkge.support.storage import Location, PathLike

_FILE = Path(__file__).with_name("recipes.toml")


def recipes() -> dict[str, dict[str, Any]]:
    return read_config(_FILE)


def read_recipe(name: str) -> dict[str, Any]:
    known = recipes()
    if name not in known:
        hint = suggestion(name, list(known)) or f"; take one of {', '.join(known)}"
        raise UserError(f"there is no recipe {name!r}{hint}")
    return known[name]


def read_config(file: PathLike) -> dict[str, Any]:
    try:
        return tomllib.loads(Location.of(file).read().decode("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read the options in {file}: {error}") from error
