"""What every reader yields, and the checks that all formats share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distkge.data.dataset import QUALIFIER, TEXT
from distkge.importing.doubts import WEIGHT, shown
from distkge.importing.options import ImportOptions
from distkge.importing.tally import Tally
from distkge.support.errors import UserError

TRIPLE = ("head", "relation", "tail")
MAX_NAME_BYTES = 65_536
BATCH_ROWS, SAMPLE_ROWS = 1 << 15, 1000
TYPE_MARK = "\0"  # a typed entity travels as type, mark, name
_TYPE_MARK = pa.scalar(TYPE_MARK, TEXT)
EXAMPLES = 3
ONLY_RELATION = "edge"  # of a list of pairs
TRUE, FALSE = ("1", "+1", "1.0", "true", "yes"), ("-1", "0", "-1.0", "0.0", "false", "no")
# The rows that are malformed, and the cause for one of them.
Fault = tuple[np.ndarray, Callable[[int], str]]


class Part(Protocol):
    """A file or table of triples."""

    @property
    def name(self) -> str: ...

    def content(self) -> Iterator[bytes]:
        """What its checksum is taken of."""


@dataclass
class TextRows:
    """Text by role: head, tail, and any of relation, their types, weight, and truth or negated."""

    columns: dict[str, pa.Array]
    numbers: np.ndarray  # of each row in its file, from 1
    unit: str = "line"
    faults: list[Fault] = field(default_factory=list)

    @classmethod
    def of(cls, columns: Mapping[str, Sequence], numbers: Sequence[int], unit: str) -> "TextRows":
        arrays = {role: pa.array(values, TEXT) for role, values in columns.items()}
        return cls(arrays, np.array(numbers), unit)


def checked(rows: TextRows, file: str, options: ImportOptions, tally: Tally) -> pa.RecordBatch:
    """The sound rows. The first malformed one is an error, unless they are to be skipped."""
    columns = {role: column.fill_null("") for role, column in rows.columns.items()}
    faults, count = list(rows.faults), len(rows.numbers)
    if not options.relation and tally.is_graph:
        tally.check_alike(file, "relation" in columns)
    if "relation" not in columns:
        columns["relation"] = constant(options.relation or ONLY_RELATION, count)
    if options.entity_types not in (None, "same"):
        for side, kind in zip(("head", "tail"), _two_types(options.entity_types), strict=True):
            columns[f"{side}_type"] = constant(kind, count)
    false = _false(columns, faults)
    for role, column in columns.items():
        faults += _size_faults(role.replace("_", " "), column)
    if "weight" in columns:
        columns["weight"] = _weights(columns["weight"], faults)
    for side in ("head", "tail"):
        if options.type_separator:
            columns[f"{side}_type"] = _prefixes(columns[side], options.type_separator, faults)
        if (kinds := columns.get(f"{side}_type")) is not None:
            faults.append((mask(pc.match_substring(kinds, TYPE_MARK)), lambda _: "a type has NUL"))
            columns[side] = pc.binary_join_element_wise(kinds, columns[side], _TYPE_MARK)

    batch = pa.record_batch(dict(sorted(columns.items())) | false)
    bad = np.logical_or.reduce([which for which, _ in faults])
    if bad.any():
        row = int(bad.argmax())
        cause = next(describe(row) for which, describe in faults if which[row])
        problem = f"{file}, {rows.unit} {rows.numbers[row]}: {cause}"
        if options.bad_lines == "error":
            raise UserError(f"{problem}; {remedy(tally.examples or not bad.all())}")
        if "malformed" not in tally.dropped:
            tally.note(f"Skipping malformed rows, such as {problem}")
        tally.skip("malformed", bad.sum())
        batch = batch.filter(~bad)
    tally.read += len(batch)
    for triple in batch.select(TRIPLE)[: EXAMPLES - len(tally.examples)].to_pylist():
        start = -1 if options.type_separator else 0  # such a name has its type already
        names = (name.split(TYPE_MARK, 1)[start:] for name in triple.values())
        tally.examples.append(tuple(map(QUALIFIER.join, names)))
    return batch


def remedy(has_sound_rows: object) -> str:
    return "correct it, " + ("or give --bad-lines skip" if has_sound_rows else "and those after it")


def constant(text: str, count: int) -> pa.Array:
    return pa.repeat(pa.scalar(text, TEXT), count)


def _two_types(text: Any) -> list[str]:
    if len(kinds := [kind.strip() for kind in text.split(",")]) != 2 or not all(kinds):
        raise UserError(f"--entity-types takes two, such as user,item, or same; not {text!r}")
    return kinds


def _false(columns: dict[str, pa.Array], faults: list[Fault]) -> dict[str, np.ndarray]:
    """Takes out the column that marks false triples, if there is one. An empty mark is true."""
    for role, marks in ("truth", FALSE), ("negated", TRUE):
        if role in columns:
            text = pc.utf8_lower(columns.pop(role))
            odd = ~mask(pc.is_in(text, pa.array(["", *TRUE, *FALSE], TEXT)))
            faults += _faults(odd, text, "{} is neither true nor false (see --truth-column)")
            return {"false": mask(pc.is_in(text, pa.array(marks, TEXT)))}
    return {}


def mask(condition: pa.BooleanArray) -> np.ndarray:
    return condition.to_numpy(zero_copy_only=False)


def _faults(which: np.ndarray, text: pa.Array, cause: str) -> list[Fault]:
    """The cause has {} where the row's text goes."""
    return [(which, lambda row: cause.replace("{}", shown(text[row].as_py()), 1))]


def _size_faults(role: str, column: pa.Array) -> list[Fault]:
    sizes, limit = pc.binary_length(column).to_numpy(), f"and the limit is {MAX_NAME_BYTES:,}"
    return [
        (sizes == 0, lambda _: f"the {role} is empty"),
        (sizes > MAX_NAME_BYTES, lambda row: f"the {role} has {sizes[row]:,} bytes, {limit}"),
    ]


def _weights(text: pa.Array, faults: list[Fault]) -> pa.Array:
    numeric = pc.match_substring_regex(text, f"^{WEIGHT.pattern}$")
    weights = pc.if_else(numeric, text, pa.scalar("nan", TEXT)).cast(pa.float32())
    odd = ~mask(pc.is_finite(weights))
    faults += _faults(odd, text, "the weight {} is not a number from 0 up, like 0.5")
    return weights


def _prefixes(names: pa.Array, separator: str, faults: list[Fault]) -> pa.Array:
    untyped = pc.find_substring(names, separator).to_numpy() < 1
    faults += _faults(untyped, names, f"{{}} has no type before {separator!r}")
    return pc.list_element(pc.split_pattern(names, separator, max_splits=1), 0)
