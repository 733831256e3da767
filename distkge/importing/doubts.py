"""When a table can be read in several ways, the import asks, with the options for each reading."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from distkge.support.errors import UserError

FIGURES = re.compile(r"[-+]?\.?\d[\d.:eE+\-/TZ ]*")  # a number, a date or a time
WEIGHT = re.compile(r"\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,4})?")
# Words of a column's name that say nothing of the kind of entity in it.
NO_KIND = """id idx index name label node entity vertex column col head tail subject object source
    target src dst dest destination from to start end first second left right parent child follower
    followee""".split()  # noqa: SIM905
SHOWN_ROWS = 3


def shown(text: str) -> str:
    """A user's text, made short and safe for a one-line message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


@dataclass
class Columns:
    """What a reader knows of a table before it reads it all."""

    file: str
    names: Sequence[str]  # the first row, unless they are `named`
    rows: Sequence[Sequence[str]]  # the first ones, as text
    named: bool
    filled: Sequence[int]  # those that hold data, and may be taken by their position
    roles: dict[str, int] = field(default_factory=dict)

    def values(self, at: int) -> list[str]:
        return [row[at] for row in self.rows if at < len(row) and row[at]]

    def is_numeric(self, at: int) -> bool:
        """Nearly all of it: a header may be among the rows."""
        values = self.values(at)
        return sum(bool(FIGURES.fullmatch(x)) for x in values) > 0.9 * len(values)

    def is_integer(self, at: int) -> bool:
        return all(map(str.isdigit, self.values(at)))

    def kinds(self, head: int, tail: int) -> str:
        """As `user,item`, if the two columns are named for different kinds of entity."""
        words = (re.findall("[A-Z]?[a-z]+|[A-Z]+", self.names[at]) for at in (head, tail))
        kinds = [
            "".join(x for x in map(str.lower, one) if x not in NO_KIND and len(x) > 1)
            for one in words
        ]
        return ",".join(kinds) if self.named and all(kinds) and kinds[0] != kinds[1] else ""

    def ask(self, cause: str, readings: dict[str, str]) -> UserError:
        rows = [*[self.names] * self.named, *self.rows[:SHOWN_ROWS]]
        start = ", ".join(f"({', '.join(map(shown, row[:8]))})" for row in rows)
        ways = "; ".join(f"for {what} give {options}" for what, options in readings.items())
        return UserError(f"{self.file}: {cause}. It starts {start}. {ways[0].upper()}{ways[1:]}")

    def readings(self, ends: Sequence[int], others: Sequence[int]) -> dict[str, str]:
        """Those with these two columns as head and tail, and one of the others or none."""
        (head, tail), found = ends, {}
        types = f" --entity-types {kinds}" if (kinds := self.kinds(head, tail)) else ""
        pairs = f"--columns {head + 1},{tail + 1}{types}"
        for at in filter(self.values, others[:3]):
            found[f"column {at + 1} as the relation"] = (
                f"--columns {head + 1},{at + 1},{tail + 1}{types}"
            )
            if all(map(WEIGHT.fullmatch, self.values(at))):
                found[f"column {at + 1} as a weight"] = f"{pairs} --weight-column {at + 1}"
            if set(self.values(at)) <= {"0", "1"}:
                found[f"column {at + 1} as true or false"] = f"{pairs} --truth-column {at + 1}"
        return found | {f"columns {head + 1} and {tail + 1} as pairs alone": pairs}

    def any_order(self, free: Sequence[int]) -> dict[str, str]:
        """The readings of three or more columns whose names tell nothing."""
        first, second, third = (at + 1 for at in free[:3])
        usual = {"the order head, relation, tail": f"--columns {first},{second},{third}"}
        found = self.readings(free[:2], free[2:]) | usual
        if not self.named and all(map(self.is_integer, free[:2])):
            found["pairs of two kinds, as users and items,"] = (
                f"--columns {first},{second} --entity-types user,item"
            )
        return found
