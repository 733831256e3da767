"""The export formats. Each writes one part of a table, from pieces, in flat memory."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from distkge.data.dataset import TEXT
from distkge.outputs.escaping import as_cell, as_word
from distkge.support.ahead import ahead
from distkge.support.storage import Location


@dataclass(frozen=True)
class NamedRows:
    columns: pa.Table  # name, and perhaps type, label or reverse_embedding
    names: pa.ChunkedArray  # unique, and so with their types where they need them
    values: np.ndarray  # float32 [rows, width]


@dataclass(frozen=True)
class ExportPart:
    folder: Location
    stem: str  # the files' path in the folder, less their suffixes
    shape: tuple[int, int]
    pieces: Iterator[NamedRows]
    threads: int = 1
    files: list[str] = field(default_factory=list)  # those written so far

    @contextmanager
    def create(self, suffix: str) -> Iterator[IO[bytes]]:
        self.files.append(self.stem + suffix)
        with (self.folder / self.files[-1]).create() as file:
            yield file


def vectors(values: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(values.reshape(-1), values.shape[1])


def parquet(part: ExportPart) -> None:
    tables = (x.columns.add_column(1, "embedding", vectors(x.values)) for x in part.pieces)
    first = next(tables)
    settings = {
        "compression": {"name": "snappy"},
        "use_dictionary": ["type"],
        "write_statistics": False,
    }
    with (
        part.create(".parquet") as file,
        pq.ParquetWriter(file, first.schema, **settings) as writer,
    ):
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def npy(part: ExportPart) -> None:
    with part.create(".npy") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": part.shape}
        np.lib.format.write_array_header_1_0(file, header)
        _raw(part, file)


def safetensors(part: ExportPart) -> None:
    """The library writes only whole tensors, so the header is ours: its length, then JSON."""
    size = 4 * part.shape[0] * part.shape[1]
    facts = {"dtype": "F32", "shape": part.shape, "data_offsets": [0, size]}
    header = json.dumps({"embedding": facts})
    header += " " * (-len(header) % 8)
    with part.create(".safetensors") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode())
        _raw(part, file)


def _raw(part: ExportPart, file: IO[bytes]) -> None:
    with part.create(".names.json") as names:
        opening = "["
        for piece in part.pieces:
            file.write(np.ascontiguousarray(piece.values).data.cast("B"))
            names.write((opening + json.dumps(piece.names.to_pylist(), indent=0)[1:-2]).encode())
            opening = ","
        names.write(b"\n]\n")


def tsv(part: ExportPart) -> None:
    """For TensorBoard's projector, whose metadata has a header only if it has several columns."""
    with part.create(".tsv") as file, part.create(".metadata.tsv") as metadata:
        for index, (piece, numbers) in enumerate(_as_text(part, "\t")):
            file.write(_lines(numbers))
            columns = [piece.names, *piece.columns.drop_columns("name").columns]
            header = "\t".join(piece.columns.column_names) + "\n"
            metadata.write(header.encode() * (index == 0 and len(columns) > 1))
            rows = zip(*(column.fill_null("").to_pylist() for column in columns), strict=True)
            metadata.write("".join("\t".join(map(as_cell, row)) + "\n" for row in rows).encode())


def word2vec(part: ExportPart) -> None:
    with part.create(".txt") as file:
        file.write(f"{part.shape[0]} {part.shape[1]}\n".encode())
        for piece, numbers in _as_text(part, " "):
            words = pa.array(map(as_word, piece.names.to_pylist()), TEXT)
            file.write(_lines(pc.binary_join_element_wise(words, numbers, _text(" "))))


def _as_text(part: ExportPart, separator: str) -> Iterator[tuple[NamedRows, pa.Array]]:
    """A line for each row, with the shortest digits that give each float32 back."""

    def format(piece: NamedRows) -> tuple[NamedRows, pa.Array]:
        digits = vectors(piece.values).cast(pa.large_list(TEXT))
        return piece, pc.binary_join(digits, _text(separator))

    with ThreadPoolExecutor(part.threads) as pool:
        yield from ahead((partial(format, piece) for piece in part.pieces), pool, part.threads)


def _lines(lines: pa.Array) -> bytes:
    whole = pa.LargeListArray.from_arrays([0, len(lines)], lines)
    return pc.binary_join(whole, _text("\n"))[0].as_buffer().to_pybytes() + b"\n"


def _text(value: str) -> pa.Scalar:
    return pa.scalar(value, TEXT)


FORMATS: dict[str, Callable[[ExportPart], None]] = {
    write.__name__: write for write in (parquet, npy, safetensors, tsv, word2vec)
}
