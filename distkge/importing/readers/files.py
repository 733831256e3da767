"""Input files: their format, their bytes, and their text in blocks of whole lines."""

import codecs
import io
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO

import numpy as np
import pyarrow as pa

from distkge.importing.options import ImportOptions
from distkge.support.errors import UserError, summary
from distkge.support.storage import CHAIN, Location

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd"}
FORMATS = {
    ".sif": "sif",
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".feather", ".ipc"], "arrow"),
    ".npy": "npy",
    ".nt": "ntriples",
    ".nq": "nquads",
    **dict.fromkeys([".ttl", ".n3"], "turtle"),
}
UNREAD = {
    **dict.fromkeys([".zip", ".tar", ".tgz", ".xz", ".7z"], "an archive; unpack it first"),
    **dict.fromkeys([".xlsx", ".xls", ".ods"], "a spreadsheet; save it as CSV"),
    **dict.fromkeys([".rdf", ".owl", ".xml", ".jsonld", ".trig"], "not read; convert it to Turtle"),
    ".obo": "in the OBO format; convert it to Turtle, as by: robot convert -i IN.obo -o OUT.ttl",
    **{
        f".{name.lower()}": f"in the {name} format; convert it to CSV, as by networkx's"
        f" to_pandas_edgelist(read_{name.lower()}(IN)).to_csv(OUT, index=False)"
        for name in ("GraphML", "GEXF", "GML")
    },
    **dict.fromkeys([".pt", ".pkl", ".pickle", ".npz"], "Python's own; save it as .npy or Parquet"),
}
# The first bytes of files whose suffix hides what they are.
SIGNATURES = {
    b"version https://git-lfs.github.com/spec/": "a Git LFS pointer, not data; run git lfs pull",
    b"PK\3\4": "a zip archive or a spreadsheet; unpack it, or save it as CSV",
    b"SQLite format": "an SQLite database; export a table as CSV",
    b"\x89HDF": "in the HDF5 format; save it as Parquet",
}
BINARY = {b"PAR1\x15": "parquet", b"ARROW1\0": "arrow", b"\xff" * 4: "arrow", b"\x93NUMPY": "npy"}
BLOCK_CHARACTERS = 1 << 20
MAX_LINE_CHARACTERS = 1 << 24


@contextmanager
def reporting(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        cause = summary(error)
        hint = "" if isinstance(error, PermissionError) else "; is it cut off or damaged?"
        raise UserError(f"cannot read {name}: {cause}{hint}") from error


@dataclass(frozen=True)
class TextBlock:
    """Whole lines of UTF-8, each ending in a line feed."""

    data: bytes
    first: int  # the number of the first line

    def lines(self) -> list[str]:
        return self.data.decode().split("\n")[:-1]


@dataclass(frozen=True)
class File:
    place: Location
    name: str = field(compare=False)  # as the user knows it
    keys: tuple[tuple[str, str], ...] = field(default=(), compare=False)  # its KEY=VALUE/ folders
    relation: str | None = field(default=None, compare=False)  # if one of those names it

    @property
    def inner_name(self) -> str:
        """Of the file itself, where a chained URL goes on to name its archive."""
        return (self.name.partition("::")[0] if CHAIN.fullmatch(self.name) else self.name).lower()

    @property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(posixpath.splitext(self.inner_name)[1])

    @property
    def suffix(self) -> str:
        """The last suffix but that of the compression."""
        stem, suffix = posixpath.splitext(self.inner_name)
        return posixpath.splitext(stem)[1] if self.compression else suffix

    def format(self, options: ImportOptions) -> str:
        with self.place.open() as file:
            start = file.read(64)
        faults = [what for mark, what in SIGNATURES.items() if start.startswith(mark)]
        if self.suffix in UNREAD and not options.input_format:
            faults = [UNREAD[self.suffix]]
        if start.startswith(b"\x1f\x8b") and not self.compression:
            faults.append("compressed with gzip; end its name in .gz")
        for fault in faults:
            raise UserError(f"{self.name} is {fault}")
        found = (kind for mark, kind in BINARY.items() if start.startswith(mark))
        return options.input_format or next(found, FORMATS.get(self.suffix, "text"))

    def content(self) -> Iterator[bytes]:
        yield (self.relation or "").encode()
        with reporting(self.name), self.place.open() as file:
            yield from iter(lambda: file.read(1 << 20), b"")

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with self.place.open() as file:
            yield pa.CompressedInputStream(file, self.compression) if self.compression else file

    def blocks(self, encoding: str, allow_nul: bool = False) -> Iterator[TextBlock]:
        """The text, with any byte-order mark removed and any line end made a line feed."""
        line = 1
        with self.open() as file:
            try:
                codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
                # Bad bytes become surrogates, which `encode` finds, so that we can name their line.
                reader = io.TextIOWrapper(file, codec, errors="surrogateescape")
            except LookupError:
                raise UserError(f"--encoding: there is no text encoding {encoding!r}") from None
            try:
                while text := reader.read(BLOCK_CHARACTERS):
                    rest = reader.readline(MAX_LINE_CHARACTERS)
                    if len(rest) == MAX_LINE_CHARACTERS:
                        line += text.count("\n")
                        raise UserError(
                            f"{self.name}, line {line}: longer than the limit of "
                            f"{MAX_LINE_CHARACTERS:,} characters; put one triple on each line"
                        )
                    text += rest
                    data = (text if text.endswith("\n") else text + "\n").encode()
                    if b"\0" in data and not allow_nul:
                        line += text.count("\n", 0, text.index("\0"))
                        raise UserError(
                            f"{self.name}, line {line}: a NUL character, which text does not have; "
                            "remove it, or name the encoding, such as --encoding utf-16-le"
                        )
                    yield TextBlock(data, line)
                    line += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
            except UnicodeError as error:
                if isinstance(error, UnicodeEncodeError):
                    line += error.object.count("\n", 0, error.start)
                raise UserError(
                    f"{self.name}, line {line}: this is not {encoding.upper()} text; name its "
                    "encoding, such as --encoding cp1252 or --encoding utf-16"
                ) from None
