"""JSON Lines: an object, or an array, on each line."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json as arrow_json

from distkge.data.dataset import TEXT
from distkge.importing.doubts import Columns
from distkge.importing.options import ImportOptions
from distkge.importing.readers import columns
from distkge.importing.readers.files import File, TextBlock
from distkge.importing.readers.rows import TextRows
from distkge.importing.tally import Tally
from distkge.support.errors import UserError

# Numbers stay as they were written: 1e3 is not 1000.0. A bare NaN is a missing value.
DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
Keys = dict[str, Any]


def read_jsonl(file: File, options: ImportOptions, tally: Tally) -> Iterator[TextRows]:
    keys: Keys = {}
    width = 0
    for block in file.blocks(options.encoding):
        if rows := _all_strings(block, keys):
            yield rows
            continue
        numbers: list[int] = []
        records, causes = [], {}
        for number, line in enumerate(block.lines(), block.first):
            if not line.strip():
                tally.skip("blank")
                continue
            try:
                record = DECODER.decode(line)
                if not keys:
                    keys = _keys(f"{file.name}, line {number}", record, options, tally)
                    width = len(record)
                records.append(_values(record, keys, width, escapes="\\u" in line))
            except (ValueError, RecursionError) as error:
                cause = str(error)
                if isinstance(error, json.JSONDecodeError | RecursionError):
                    cause = f"not one JSON value on one line ({getattr(error, 'msg', 'too deep')})"
                causes[len(numbers)] = cause
                records.append([])
            numbers.append(number)
        if not keys:  # no line so far is sound, so there are no columns yet
            if causes and options.bad_lines == "error":
                raise UserError(f"{file.name}, line {numbers[0]}: {causes[0]}; give JSON Lines")
            tally.skip("malformed", len(causes))
            continue
        table = {role: [row[at] if row else "" for row in records] for at, role in enumerate(keys)}
        rows = TextRows.of(table, numbers, "line")
        rows.faults.append((np.isin(np.arange(len(numbers)), list(causes)), causes.__getitem__))
        yield rows


def _keys(where: str, record: Any, options: ImportOptions, tally: Tally) -> Keys:
    """The key or index of each role, from the first record."""
    if isinstance(record, dict):
        # The order of keys means nothing, so none is taken by its position.
        table = Columns(where, list(record), [[*map(str, record.values())]], True, filled=[])
        known = columns.known_roles(table.names)
        table.filled = range(len(record)) if known.keys() == {"head", "tail"} else []
        keys = {role: table.names[at] for role, at in columns.assign(table, options, tally).items()}
        is_marked = options.truth_column or "truth" in keys
        return keys if is_marked else {"negated": "negated"} | keys  # KGX has it only where true
    if not isinstance(record, list) or any(isinstance(value, dict | list) for value in record):
        raise ValueError("expected one triple on each line, as an object or an array")
    row = list(map(str, record))
    return columns.assign(Columns(where, row, [row], False, range(len(row))), options, tally)


def _all_strings(block: TextBlock, keys: Keys) -> TextRows | None:
    """Arrow reads a block of objects whose values are all strings, many times faster."""
    if not isinstance(keys.get("head"), str):
        return None
    schema = pa.schema(dict.fromkeys(keys.values(), TEXT))
    parsing = arrow_json.ParseOptions(schema, unexpected_field_behavior="ignore")
    reading, lines = arrow_json.ReadOptions(False, len(block.data)), block.data.count(b"\n")
    with suppress(pa.ArrowException):
        table = arrow_json.read_json(pa.BufferReader(block.data), reading, parsing)
        table.validate(full=True)
        is_whole = len(table) == lines == block.data.count(b"}\n{") + 1
        found = {role: table[key].combine_chunks() for role, key in keys.items()}
        if is_whole and not any(x.null_count for role, x in found.items() if role != "negated"):
            return TextRows(found, block.first + np.arange(lines))
    return None


def _values(record: Any, keys: Keys, width: int, escapes: bool) -> list[str]:
    by_index = isinstance(keys["head"], int)
    if not isinstance(record, list if by_index else dict) or (by_index and len(record) != width):
        raise ValueError(f"expected an array of {width} values" if by_index else "not an object")
    values = []
    for role, key in keys.items():
        value = record[key] if isinstance(record, list) else record.get(key)
        if value is None and role in ("truth", "negated"):
            value = ""
        elif isinstance(value, bool):
            value = json.dumps(value)
        elif not isinstance(value, str):
            problem = "missing or null" if value is None else "not a string or a number"
            raise ValueError(f"the value of {key!r} is {problem}")
        elif escapes:
            value.encode()  # half a surrogate pair raises a ValueError
        values.append(value)
    return values
