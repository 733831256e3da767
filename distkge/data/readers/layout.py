"""Works out from its first lines how a text file is laid out."""

import re
from collections import Counter
from dataclasses import dataclass

from distkge.data.options import ImportOptions
from distkge.data.readers import columns
from distkge.data.readers.fields import Dialect
from distkge.data.readers.rows import TRIPLE
from distkge.data.tally import Tally, shown
from distkge.errors import UserError

DELIMITERS = "\t,;|"
DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
MAX_TITLE_ROWS = 20
QUOTED = re.compile(r'"(?:[^"]|"")*+"')
NUMBER = re.compile(r"[-+]?[\d.]+")


@dataclass(frozen=True)
class Layout:
    roles: dict[str, int]
    width: int  # a row has this many fields, and any more are empty
    header: list[str] | None
    start: int  # how many of the sample's rows come before the data


def dialect_of(lines: list[str], options: ImportOptions) -> Dialect:
    if options.delimiter is None:
        delimiter = _delimiter(lines)
    else:
        delimiter = DELIMITER_NAMES.get(options.delimiter, options.delimiter)
        if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n\0':
            raise UserError(
                f"--delimiter takes one ASCII character, 'tab' or 'space', not {delimiter!r}"
            )
    if options.quotes != "auto":
        return Dialect(delimiter, options.quotes == "yes")
    return Dialect(delimiter, delimiter not in "\t " or _quotes_enclose(lines, delimiter))


def _delimiter(lines: list[str]) -> str:
    """The mark that cuts most lines into one number of fields, three or more."""
    if lines and (stated := re.fullmatch(r'"?sep=([\t,;|])"?', lines[0])):  # as Excel reads it
        return stated[1]

    def fitting(mark: str) -> int:
        bare = lines if mark == "\t" else (QUOTED.sub("", line) for line in lines)
        counts = Counter(line.count(mark) for line in bare)
        return max((times for count, times in counts.items() if count >= 2), default=0)

    def present(mark: str) -> int:
        return sum(mark in line.strip() for line in lines)

    # Names seldom hold a tab, and often hold a comma.
    if 2 * present("\t") >= len(lines):
        return "\t"
    best = max(DELIMITERS, key=lambda mark: (fitting(mark), present(mark)))
    spaced = sum(len(QUOTED.sub("_", line).split()) >= 3 for line in lines)
    punctuated = sum(re.search(f"[{DELIMITERS}] ", line) is not None for line in lines)
    return " " if spaced > fitting(best) and 2 * punctuated < len(lines) else best


def _quotes_enclose(lines: list[str], delimiter: str) -> bool:
    """Between tabs or spaces a quote is text, unless a CSV writer clearly put it there."""
    lines = [line for line in lines if '"' in line]
    field = rf'{QUOTED.pattern}|[^"{delimiter}]*+'
    if not all(re.fullmatch(rf"(?:{field})(?:{delimiter}(?:{field}))*+ *", line) for line in lines):
        return False
    for line in lines:
        inner = [found[1:-1] for found in QUOTED.findall(line)]
        if len(inner) >= len(TRIPLE) or any(re.search(f'[",{delimiter}]', text) for text in inner):
            return True
    return False


def layout_of(file: str, sample: list[list[str]], options: ImportOptions, tally: Tally) -> Layout:
    """`sample` is the first rows that are not blank."""
    at = _header_row(file, sample, options, tally)
    header, start = (None, 0) if at is None else (sample[at], at + 1)
    data = sample[start:]
    least = len(TRIPLE) + len(columns.requested(options).keys() - TRIPLE)
    if header is None:
        usual = Counter(len(row) for row in data if len(row) >= least).most_common(1)
        names = next((row for row in data if usual and len(row) == usual[0][0]), data[0])
        names = names + [""] * (least - len(names))  # short rows are reported by their line
    else:
        names = header
    filled = [
        index
        for index, name in enumerate(names)
        if len(names) == least
        or (header and name)
        or any(row[index : index + 1] > [""] for row in data)
    ]
    roles, assumed = columns.assign(file, names, options, named=bool(header), filled=filled)
    width = max([*filled, *roles.values()]) + 1
    if assumed:
        whole = [row for row in data if len(row) >= width]
        relations, tails = ([row[roles[role]] for row in whole] for role in ("relation", "tail"))
        columns.check_order(file, roles, relations, tails)
    if header:
        used = ", ".join(f"{role} from {shown(header[index])}" for role, index in roles.items())
        unused = [shown(header[index]) for index in filled if index not in roles.values()]
        tally.note(f"Header: {used}" + (f"; ignored: {', '.join(unused[:10])}" if unused else ""))
    return Layout(roles, width, header, start)


def _header_row(
    file: str, sample: list[list[str]], options: ImportOptions, tally: Tally
) -> int | None:
    if options.header == "no":
        return None
    wanted = columns.requested(options).values()
    names = [column for column in wanted if not columns.is_position(column)]
    sizes = [sum(map(bool, row)) for row in sample]
    usual = Counter(size for size in sizes if size >= len(TRIPLE)).most_common(1)
    for at, row in enumerate(sample[:MAX_TITLE_ROWS]):
        if names and all(columns.find(name, row) is not None for name in names):
            return at
        if len(columns.known_roles(row)) == len(TRIPLE):
            return at
        if usual and sizes[at] == usual[0][0]:
            break  # a title is not as wide as the table
    first = next((at for at, size in enumerate(sizes[:MAX_TITLE_ROWS]) if size >= len(TRIPLE)), 0)
    if options.header == "yes":
        return first
    row, rest = sample[first], sample[first + 1 :]
    if names or not _stands_out(row, rest):
        return None
    if len(columns.known_roles(row)) >= 2 or (
        options.columns and _names_columns(row, rest, options)
    ):
        tally.note(f"{file}: its first row is taken as a header; if it is data, give --header no")
        return first
    if len(rest) >= 10 and _names_columns(row, rest, options):
        tally.note(
            f"Warning: {file}: its first row ({', '.join(map(shown, row[:5]))}) is read as a "
            "triple; if it is a header, give --header yes"
        )
    return None


def _stands_out(row: list[str], rest: list[list[str]]) -> bool:
    """Whether no field of a row is a number, or comes again in the rows below."""
    below = {field for other in rest for field in other if field}
    return not any(field in below or NUMBER.fullmatch(field) for field in row)


def _names_columns(row: list[str], rest: list[list[str]], options: ImportOptions) -> bool:
    """Whether a row has words above a column of numbers, or above relations that all repeat."""
    table = list(zip(*(other for other in rest if len(other) == len(row)), strict=True))
    relation = int(columns.requested(options).get("relation", 2)) - 1
    return any(all(map(NUMBER.fullmatch, column)) for column in table) or (
        0 <= relation < len(table) and min(Counter(table[relation]).values()) > 1
    )
