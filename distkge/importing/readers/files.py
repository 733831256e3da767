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
from distkge.support.storage import Location

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd"}
FORMATS = {
    ".sif": "sif",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".nt": "ntriples",
    ".nq": "nquads",
    ".ttl": "turtle",
}
UNREAD = {
    **dict.fromkeys([".zip", ".tar", ".tgz", ".xz", ".7z"], "an archive; unpack it first"),
    **dict.fromkeys([".xlsx", ".xls", ".ods"], "a spreadsheet; save it as CSV"),
    **dict.fromkeys([".rdf", ".owl", ".xml", ".jsonld"], "not read; convert it to N-Triples"),
}
LFS_POINTER = b"version https://git-lfs.github.com/spec/"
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

    @property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(posixpath.splitext(self.name.lower())[1])

    @property
    def suffix(self) -> str:
        """The last suffix but that of the compression."""
        stem, suffix = posixpath.splitext(self.name.lower())
        return posixpath.splitext(stem)[1] if self.compression else suffix

    def format(self, options: ImportOptions) -> str:
        with self.place.open() as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise UserError(f"{self.name} is a Git LFS pointer, not the data; run git lfs pull")
        if self.suffix in UNREAD and not options.input_format:
            raise UserError(f"{self.name} is {UNREAD[self.suffix]}")
        return options.input_format or FORMATS.get(self.suffix, "text")

    def content(self) -> Iterator[bytes]:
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
