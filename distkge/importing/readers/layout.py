"""Works out from its first lines how a text file is laid out."""

import re
from collections import Counter
from dataclasses import dataclass

from distkge.importing.doubts import Columns, shown
from distkge.importing.options import ImportOptions
from distkge.importing.readers import columns
from distkge.importing.readers.fields import NUMBER, Dialect
from distkge.importing.readers.rows import TRIPLE
from distkge.importing.tally import Tally
from distkge.support.errors import UserError

DELIMITERS = "\t,;|"
DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
MAX_TITLE_ROWS, MANY_ROWS = 20, 10
REMARK = re.compile(r"[#%](\s|#|%|$)")
QUOTED = re.compile(r'"(?:[^"]|"")*+"')
RELATION_WORDS = {"relation", "predicate", "relationship", "relationtype"}
PAIRED = re.compile(r"([a-z]{4,})[1a] \1[2b]|\w+id \w+id")  # as protein1, or user_id


@dataclass(frozen=True)
class TextLayout:
    roles: dict[str, int]
    width: int  # a row has this many fields, and any more are empty
    header: list[str] | None
    start: int  # how many of the sample's rows come before the data


def dialect_of(lines: list[str], options: ImportOptions) -> Dialect:
    if options.delimiter is None:
        delimiter = _delimiter([line for line in lines if not REMARK.match(line)] or lines)
    else:
        delimiter = DELIMITER_NAMES.get(options.delimiter, options.delimiter)
        if not re.fullmatch(r'[^"\r\n\0]|[^"\w\s\0]{2,4}', delimiter):
            raise UserError(
                f"--delimiter takes a mark such as ; or ::, or 'tab' or 'space', not {delimiter!r}"
            )
    as_csv = options.quotes == "auto" and delimiter not in "\t "
    return Dialect(delimiter, "yes" if as_csv else options.quotes)


def _delimiter(lines: list[str]) -> str:
    """The mark that cuts most lines into one number of fields, three if it can."""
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
    if 2 * present(best) > len(lines) or fitting(best) >= max(1, spaced):
        return best
    if all(" " not in line.strip() and line.count("::") > 1 for line in lines):  # MovieLens
        return "::"
    return " " if spaced or present(" ") else best


def layout_of(
    file: str, sample: list[list[str]], dialect: Dialect, options: ImportOptions, tally: Tally
) -> TextLayout:
    """`sample` is the first rows that are not blank."""
    earlier = tally.headers.get(dialect.delimiter)
    at = 0 if sample[0] == earlier else _header_row(file, sample, options, tally)
    header, start = (None, 0) if at is None else (sample[at], at + 1)
    if header:
        tally.headers[dialect.delimiter] = header
    elif earlier and len(earlier) == len(sample[0]):
        header = earlier  # a file that was cut into parts has its header only in the first
        tally.note("Files with no header are read by the header of the file before them.")
    data = sample[start:]
    wanted = columns.requested(options).keys()
    least = _least_width(sample, options) + len(wanted - {*TRIPLE, "truth"})
    if not (names := header):
        widths = Counter(len(row) for row in data if len(row) >= least)
        names = max(data, key=lambda row: widths[len(row)])
        names = names + [""] * (least - len(names))  # short rows are reported by their line
    used = {at for row in [*data, header or []] for at, field in enumerate(row) if field}
    filled = [at for at in range(len(names)) if at in used or len(names) == least]
    table = Columns(file, names, data, bool(header), filled)
    roles = columns.assign(table, options, tally)
    width = max([*filled, *roles.values()]) + 1
    if header:
        taken = ", ".join(f"{role} from {shown(header[index])}" for role, index in roles.items())
        unused = [shown(header[index]) for index in filled if index not in roles.values()]
        tally.note(f"Header: {taken}" + (f"; ignored: {', '.join(unused[:10])}" if unused else ""))
    return TextLayout(roles, width, header, start)


def _least_width(sample: list[list[str]], options: ImportOptions) -> int:
    """2 for a list of pairs, or else 3."""
    if options.columns:
        return options.columns.count(",") + 1
    others = len(columns.requested(options).keys() - {"truth"})
    widths = Counter(sum(map(bool, row)) - others for row in sample)
    return 2 if widths[2] > 4 * sum(n for width, n in widths.items() if width > 2) else 3


def _header_row(
    file: str, sample: list[list[str]], options: ImportOptions, tally: Tally
) -> int | None:
    if options.header == "no":
        return None
    wanted = columns.requested(options).values()
    names = [column for column in wanted if not columns.is_position(column)]
    top, least = sample[:MAX_TITLE_ROWS], _least_width(sample, options)
    for at, row in enumerate(top):
        if len(columns.known_roles(row)) >= max(2, least - (not row[0])) or (
            names and all(columns.find(name, row) is not None for name in names)
        ):
            _check_titles(file, sample, at, tally)
            return at
    first = next((at for at, row in enumerate(top) if sum(map(bool, row)) >= least), 0)
    if options.header == "yes":
        return first
    row, rest = sample[first], sample[first + 1 :]
    counts_up = [x for x in row if x] == [*map(str, range(sum(map(bool, row))))]  # as pandas writes
    if counts_up and rest and not any(map(NUMBER.fullmatch, rest[0][-2:])):
        return first
    if names or not _stands_out(row, rest):
        return None
    is_sure, is_likely = _names_columns(row, rest, options)
    where = f"{file}: {_quote(row)}"
    if is_sure or (is_likely and options.columns):
        tally.note(f"{where} is taken as a header; if it is data, give --header no")
        return first
    if is_likely and len(rest) >= MANY_ROWS:
        tally.note(f"Warning: {where} is read as a triple; if it is a header, give --header yes")
    return None


def _check_titles(file: str, sample: list[list[str]], header: int, tally: Tally) -> None:
    """Rows above a header are titles. One as wide as the header might be a triple."""
    for at, row in enumerate(sample[:header]):
        if sum(map(bool, row)) >= sum(map(bool, sample[header])):
            words = [field for field in row if not NUMBER.fullmatch(field)]
            if not _stands_out(words, sample[at + 1 :]):
                raise UserError(
                    f"{file}: {_quote(sample[header])} looks like a header, but triples come "
                    "before it; move it to the top, or give --header no if it is a triple too"
                )
            tally.note(f"{file}: {_quote(row)} is taken as a title; if not, give --header no")


def _quote(row: list[str]) -> str:
    return f"the row ({', '.join(map(shown, row[:5]))})"


def _stands_out(row: list[str], rest: list[list[str]]) -> bool:
    """Whether no field of a row is a number, or comes again in the rows below."""
    below = {field for other in rest for field in other if field}
    return not any(field in below or NUMBER.fullmatch(field) for field in row)


def _names_columns(row: list[str], rest: list[list[str]], options: ImportOptions) -> list[bool]:
    """Whether a row that stands out is surely a header, and whether it is likely to be one."""
    below = list(zip(*(other for other in rest if len(other) == len(row)), strict=True))
    words, has_digit = [*map(columns.plain, row)], re.compile(r"\d").search
    over_numbers = any(all(map(NUMBER.fullmatch, column)) for column in below)
    over_ids = not any(map(has_digit, row)) and all(all(map(has_digit, x)) for x in below)
    differs = over_numbers or (len(row) == 2 and over_ids) or PAIRED.fullmatch(" ".join(words))
    kinds = [*map(columns.stem, (options.entity_types or "").split(","))]
    worded = rest and (RELATION_WORDS & {*words} or [*map(columns.stem, row)] == kinds)
    is_sure = len(columns.known_roles(row)) >= 2 or worded or (len(rest) >= MANY_ROWS and differs)
    relation = int(columns.requested(options).get("relation", "2" if len(row) > 2 else "0")) - 1
    repeats = 0 <= relation < len(below) and min(Counter(below[relation]).values()) > 1
    return [bool(is_sure), over_numbers or repeats]
