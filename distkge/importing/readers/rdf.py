"""N-Triples, N-Quads and Turtle, through pyoxigraph."""

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distkge.data.dataset import TEXT
from distkge.importing.options import ImportOptions
from distkge.importing.readers.files import File, TextBlock
from distkge.importing.readers.rows import BATCH_ROWS, TRIPLE, TextRows, mask, remedy
from distkge.importing.tally import Tally
from distkge.support.errors import UserError

BASE = "distkge-base:/"  # for relative IRIs in Turtle, and taken off again
# The parser gives a random label to each blank node that Turtle writes as [] or in a list.
RANDOM_LABEL = re.compile(r"[0-9a-f]{24,32}")
IRI = r"<https?://[a-zA-Z0-9.-]+(/[\w.~/,:()-]*)?(#[\w.~/-]*)?>"


def read_rdf(file: File, options: ImportOptions, tally: Tally) -> Iterator[TextRows]:
    """An IRI is named without its brackets, and a blank node as _:label. Graphs are merged."""
    try:
        import pyoxigraph as rdf
    except ImportError:
        raise UserError(f"{file.name} needs the rdf extra: pip install pyoxigraph") from None

    kind = file.format(options)
    anonymous: dict[str, int] = {}
    scope = ""

    def name(term: Any) -> str:
        nonlocal scope
        if isinstance(term, rdf.NamedNode):
            return term.value.removeprefix(BASE)
        if kind == "turtle" and RANDOM_LABEL.fullmatch(term.value):
            scope = scope or file.place.describe()["sha256"][:12]
            return f"_:{scope}-{anonymous.setdefault(term.value, len(anonymous))}"
        return f"_:{term.value}"

    syntax = rdf.RdfFormat.from_extension("ttl" if kind == "turtle" else kind[:2])
    if kind == "turtle":
        statements = _whole(file, options, lambda source: rdf.parse(source, syntax, base_iri=BASE))
        yield from _edges(statements, name, tally)
        return
    for block in file.blocks(options.encoding, allow_nul=True):
        if tally.is_graph:  # whose order does not matter
            plain, block = _plain_lines(block)
            yield plain
        statements = _by_line(file, block, options, tally, lambda x: rdf.parse(x, syntax))
        yield from _edges(iter(statements), name, tally)


def _plain_lines(block: TextBlock) -> tuple[TextRows, TextBlock]:
    """Arrow reads the lines of three ordinary IRIs, and leaves them blank for the parser."""
    lines = pc.split_pattern(pa.array([block.data[:-1]], pa.large_binary()).view(TEXT), "\n").values
    is_plain = pc.match_substring_regex(lines, f"^{IRI} {IRI} {IRI} \\.$")
    terms = pc.split_pattern(pc.utf8_slice_codeunits(lines.filter(is_plain), 1, -3), "> <").values
    found = {role: terms.take(np.arange(at, len(terms), 3)) for at, role in enumerate(TRIPLE)}
    others = pc.if_else(is_plain, "", lines).to_pylist() if is_plain.false_count else []
    rest = TextBlock("\n".join([*others, ""]).encode(), block.first)
    return TextRows(found, block.first + np.flatnonzero(mask(is_plain))), rest


def _edges(statements: Iterator[Any], name: Any, tally: Tally) -> Iterator[TextRows]:
    import pyoxigraph as rdf

    done = 0
    while batch := list(itertools.islice(statements, BATCH_ROWS)):
        triples, numbers = [], []
        for number, quad in enumerate(batch, done + 1):
            if isinstance(tail := quad.object, rdf.Literal):
                tally.skip("literals")
            elif isinstance(tail, rdf.Triple):
                tally.skip("triple terms")
            else:
                triples.append((name(quad.subject), name(quad.predicate), name(tail)))
                numbers.append(number)
        done += len(batch)
        if triples:
            table = dict(zip(TRIPLE, zip(*triples, strict=True), strict=True))
            yield TextRows.of(table, numbers, "statement")


def _by_line(file: File, block: TextBlock, options: ImportOptions, tally: Tally, parse: Any) -> Any:
    """A block with an error is parsed again line by line, to name or skip just the bad lines."""
    with suppress(SyntaxError):
        return list(parse(block.data))
    statements, errors = [], {}
    for number, line in enumerate(block.lines(), block.first):
        try:
            statements += list(parse(line + "\n"))
        except SyntaxError as error:
            errors[number] = error
    if errors and options.bad_lines == "error":
        raise _refusal(file, min(errors), errors[min(errors)], remedy(tally.examples or statements))
    tally.skip("malformed", len(errors))
    return statements


def _whole(file: File, options: ImportOptions, parse: Any) -> Iterator[Any]:
    blocks = file.blocks(options.encoding, allow_nul=True)

    class Source:
        rest = memoryview(b"")

        def read(self, size: int) -> bytes:
            if not self.rest and (block := next(blocks, None)):
                self.rest = memoryview(block.data)
            piece, self.rest = self.rest[:size], self.rest[size:]
            return bytes(piece)

    try:
        yield from parse(Source())
    except SyntaxError as error:
        raise _refusal(file, error.lineno, error, "correct it") from None
    except MemoryError as error:  # the parser's limit on one term
        raise UserError(f"{file.name} has a term that is too long: {error}") from None


def _refusal(file: File, line: int | None, error: SyntaxError, fix: str) -> UserError:
    cause = re.sub(r"^Parser error .*?: ", "", error.msg)
    return UserError(f"{file.name}, line {line}: syntax error: {cause!r:.200}; {fix}")
