"""Files and folders on any fsspec file system, and the manifests that make a folder whole."""

import hashlib
import io
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from distkge.errors import UserError

PathLike = str | os.PathLike[str]
# The format version that this release writes for each kind of folder.
FORMATS = {"dataset": 1, "run": 1, "checkpoint": 1, "export": 1}
MARKER = ".distkge"


@dataclass(frozen=True)
class Location:
    """A path on a file system."""

    fs: Any
    path: str

    @classmethod
    def of(cls, url: "PathLike | Location") -> "Location":
        if isinstance(url, Location):
            return url
        name = os.fspath(url)
        try:
            # Listings are not cached: other ranks write to the same folders.
            fs, path = fsspec.url_to_fs(name, use_listings_cache=False)
            fs.exists(path)  # finds missing credentials, which each store reports in its own way
        except Exception as error:
            raise UserError(f"cannot open {name}: {error}") from error
        return cls(fs, path)

    def __truediv__(self, name: str) -> "Location":
        return Location(self.fs, f"{self.path.rstrip('/')}/{name}")

    def __str__(self) -> str:
        return self.path if self.is_local else self.fs.unstrip_protocol(self.path)

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    def exists(self) -> bool:
        return self.fs.exists(self.path)

    def children(self) -> list[str]:
        """The names in this folder; none if it does not exist."""
        if not self.fs.isdir(self.path):
            return []
        paths = {path.rstrip("/") for path in self.fs.ls(self.path, detail=False)}
        return sorted(path.rpartition("/")[2] for path in paths - {self.path.rstrip("/")})

    def remove(self) -> None:
        if self.is_local and self.exists():
            self.fs.rm(self.path, recursive=True)
        elif not self.is_local:  # their rm() takes a glob, and a folder's name may have brackets
            for name in self.fs.find(self.path):
                self.fs.rm_file(name)

    def open(self, **settings: Any) -> IO[bytes]:
        if isinstance(self.fs, MemoryFileSystem):  # its readers would all share one position
            return io.BytesIO(self.read())
        return self.fs.open(self.path, "rb", **settings)

    def read(self) -> bytes:
        return self.fs.cat_file(self.path)

    @contextmanager
    def create(self) -> Iterator[IO[bytes]]:
        """Write a file that appears whole or not at all."""
        if not self.is_local:
            file = self.fs.open(self.path, "wb", autocommit=False)
            try:
                with file:
                    yield file
            except BaseException:
                file.discard()
                raise
            file.commit()
            return
        folder, name = os.path.split(self.path)
        os.makedirs(folder, exist_ok=True)
        draft = os.path.join(folder, f".{name}.{uuid.uuid4().hex}.tmp")
        try:
            with open(draft, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, self.path)
        except OSError as error:
            if error.errno:  # a failed write names no file
                error.filename = error.filename or self.path
            raise
        finally:
            with suppress(FileNotFoundError):
                os.remove(draft)

    def write(self, content: bytes) -> None:
        with self.create() as file:
            file.write(content)

    def describe(self) -> dict[str, Any]:
        """The size and checksum of a file, as manifests list them."""
        with self.open() as file:
            digest = hashlib.sha256()
            while piece := file.read(1 << 20):
                digest.update(piece)
            return {"bytes": file.tell(), "sha256": digest.hexdigest()}


def claim(folder: Location, kind: str) -> None:
    """Mark a new or empty folder as ours. Any other must be one that we made for this kind."""
    if folder.fs.isfile(folder.path):
        raise UserError(f"{folder} is a file; give --out a new folder")
    names = [name for name in folder.children() if not name.startswith(f".{MARKER}.")]
    if not names:
        try:
            (folder / MARKER).write(kind.encode())
        except OSError as error:
            raise UserError(f"cannot write {folder}: {error.strerror or error}") from error
    elif MARKER not in names or (folder / MARKER).read() != kind.encode():
        raise UserError(f"{folder} is not empty and is not a distkge {kind}; choose another --out")


def write_manifest(file: Location, kind: str, content: dict[str, Any]) -> dict[str, Any]:
    manifest = {"kind": kind, "format": FORMATS[kind], **content}
    file.write(json.dumps(manifest, indent=1, ensure_ascii=False).encode() + b"\n")
    return manifest


def read_manifest(file: Location, kind: str) -> dict[str, Any]:
    try:
        manifest = json.loads(file.read())
        version = int(manifest["format"])
    except (FileNotFoundError, NotADirectoryError):
        folder, _, name = str(file).rpartition("/")
        raise UserError(f"{folder} is not a finished distkge {kind}: it has no {name}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} is damaged: {error}") from error
    if version > FORMATS[kind]:
        raise UserError(f"{file} has format {version}, from a later release; upgrade distkge")
    return manifest
