"""What every reader yields, and the checks that all formats share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distkge.importing.options import ImportOptions
from distkge.importing.tally import Tally, shown
from distkge.support.errors import UserError

TEXT = pa.large_string()
TRIPLE = ("head", "relation", "tail")
MAX_NAME_BYTES = 65_536
BATCH_ROWS = 1 << 15
TYPE_MARK = "\0"  # a typed entity travels as type, mark, name
EXAMPLES = 3
DECIMAL = r"^\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,4})?$"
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
    """Text by role: head, relation, tail, and any of head_type, tail_type and weight."""

    columns: dict[str, pa.Array]
    numbers: np.ndarray  # of each row in its file, from 1
    unit: str = "line"
    faults: list[Fault] = field(default_factory=list)

    @classmethod
    def of(cls, columns: Mapping[str, Sequence], numbers: Sequence[int], unit: str) -> "TextRows":
        arrays = {role: pa.array(values, TEXT) for role, values in columns.items()}
        return cls(arrays, np.array(numbers), unit)


def is_weighted(options: ImportOptions) -> bool:
    return options.weight_column is not None or options.duplicates == "sum"


def checked(rows: TextRows, file: str, options: ImportOptions, tally: Tally) -> pa.RecordBatch:
    """The sound rows. The first malformed one is an error, unless they are to be skipped."""
    columns = {role: column.fill_null("") for role, column in rows.columns.items()}
    faults = list(rows.faults)
    for role, column in columns.items():
        faults += _size_faults(role.replace("_", " "), column)
    if "weight" in columns:
        columns["weight"] = _weights(columns["weight"], faults)
    elif is_weighted(options):
        columns["weight"] = pa.array(np.ones(len(rows.numbers), np.float32))
    for side in ("head", "tail"):
        if options.type_separator:
            columns[f"{side}_type"] = _prefixes(columns[side], options.type_separator, faults)
        if (kinds := columns.get(f"{side}_type")) is not None:
            faults.append((mask(pc.match_substring(kinds, TYPE_MARK)), lambda _: "a type has NUL"))
            columns[side] = pc.binary_join_element_wise(
                kinds, columns[side], pa.scalar(TYPE_MARK, TEXT)
            )

    batch = pa.record_batch(dict(sorted(columns.items())))
    bad = np.logical_or.reduce([which for which, _ in faults])
    if bad.any():
        row = int(bad.argmax())
        cause = next(describe(row) for which, describe in faults if which[row])
        problem = f"{file}, {rows.unit} {rows.numbers[row]}: {cause}"
        if options.bad_lines == "error":
            raise UserError(f"{problem}; correct it, or give --bad-lines skip")
        if "malformed" not in tally.dropped:
            tally.note(f"Skipping malformed rows, such as {problem}")
        tally.skip("malformed", bad.sum())
        batch = batch.filter(~bad)
    tally.read += len(batch)
    for triple in batch.select(TRIPLE)[: EXAMPLES - len(tally.examples)].to_pylist():
        tally.examples.append(tuple(name.replace(TYPE_MARK, ": ") for name in triple.values()))
    return batch


def mask(condition: pa.BooleanArray) -> np.ndarray:
    return condition.to_numpy(zero_copy_only=False)


def _size_faults(role: str, column: pa.Array) -> list[Fault]:
    sizes = pc.binary_length(column).to_numpy()
    return [
        (sizes == 0, lambda _: f"the {role} is empty"),
        (
            sizes > MAX_NAME_BYTES,
            lambda row: f"the {role} has {sizes[row]:,} bytes, and the limit is {MAX_NAME_BYTES:,}",
        ),
    ]


def _weights(text: pa.Array, faults: list[Fault]) -> pa.Array:
    numeric = pc.match_substring_regex(text, DECIMAL)
    weights = pc.if_else(numeric, text, pa.scalar("nan", TEXT)).cast(pa.float32())
    faults.append(
        (
            ~mask(pc.is_finite(weights)),
            lambda row: (
                f"the weight {shown(text[row].as_py())} is not a number from 0 up, like 0.5"
            ),
        )
    )
    return weights


def _prefixes(names: pa.Array, separator: str, faults: list[Fault]) -> pa.Array:
    faults.append(
        (
            pc.find_substring(names, separator).to_numpy() < 1,
            lambda row: f"{shown(names[row].as_py())} has no type before {separator!r}",
        )
    )
    return pc.list_element(pc.split_pattern(names, separator, max_splits=1), 0)
