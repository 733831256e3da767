"""Files and folders on any fsspec file system, and the manifests that make a folder whole."""

import fcntl
import hashlib
import io
import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import IO, Any

import fsspec
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from distkge.support.errors import UserError

PathLike = str | os.PathLike[str]
# The format version that this release writes for each kind of folder.
FORMATS = {"dataset": 2, "run": 2, "checkpoint": 2, "export": 2, "study": 1}
MANIFESTS = {
    "dataset": "dataset.json",
    "run": "run.json",
    "export": "model.json",
    "study": "study.json",
}
MARKER = ".distkge"
# "::" chains URLs only where a file system wraps another. Elsewhere it is part of a name.
CHAIN = re.compile(r"(zip|tar|\w+cache)(://.*)?::.+|.+::\w+://.*")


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
        if "://" not in name:
            return cls(LocalFileSystem(), os.path.abspath(os.path.expanduser(name)))
        try:
            fs, path = fsspec.url_to_fs(name) if CHAIN.fullmatch(name) else _unchained(name)
            fs.exists(path)  # finds missing credentials, which each store reports in its own way
        except Exception as error:
            is_passing = re.search("Connect|Timeout", type(error).__name__)  # worth a restart
            raise (OSError if is_passing else UserError)(f"cannot open {name}: {error}") from error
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
            if not isinstance(self.fs, AsyncFileSystem) and self.exists():  # its empty folders
                self.fs.rm(self.path, recursive=True)

    def open(self, **settings: Any) -> IO[bytes]:
        if isinstance(self.fs, MemoryFileSystem):  # its readers would all share one position
            return io.BytesIO(self.read())
        return self.fs.open(self.path, "rb", **settings)

    def read(self) -> bytes:
        return self.fs.cat_file(self.path)

    @contextmanager
    def create(self) -> Iterator[IO[bytes]]:
        """Write a file that appears whole or not at all."""
        if isinstance(self.fs, AsyncFileSystem | MemoryFileSystem):  # stores with no rename
            file = self.fs.open(self.path, "wb", autocommit=False)
            try:
                with file:
                    yield file
            except BaseException:
                file.discard()
                raise
            file.commit()
            return
        folder, _, name = self.path.rpartition("/")
        self.fs.makedirs(folder or "/", exist_ok=True)
        draft = Location(self.fs, f"{folder}/.{name}.{uuid.uuid4().hex}.tmp")
        try:
            opened = open if self.is_local else self.fs.open
            with opened(draft.path, "wb") as file, draft.leased():
                yield file
                if self.is_local:
                    file.flush()
                    os.fsync(file.fileno())
                else:
                    file.close()
                draft.move(self)
        except BaseException as error:
            if isinstance(error, OSError) and error.errno:  # a failed write names no file
                error.filename = error.filename or self.path
            with suppress(OSError):
                self.fs.rm_file(draft.path)
            raise

    def clear_drafts(self) -> None:
        """Delete what killed writers of this file left."""
        path, _, name = self.path.rpartition("/")
        folder, draft = Location(self.fs, path), re.compile(rf"\.{re.escape(name)}\.\w{{32}}\.tmp")
        for found in filter(draft.fullmatch, folder.children()):
            (folder / found).remove_unless_leased()

    def move(self, target: "Location") -> None:
        """Put this file in the target's place."""
        self.fs.makedirs(target.path.rpartition("/")[0] or "/", exist_ok=True)
        if isinstance(self.fs, AsyncFileSystem | MemoryFileSystem):  # their mv() takes a glob
            self.fs.cp_file(self.path, target.path)
            self.fs.rm_file(self.path)
        else:
            (os.replace if self.is_local else self.fs.mv)(self.path, target.path)

    @contextmanager
    def leased(self, mode: int = fcntl.LOCK_SH) -> Iterator[bool]:
        """Keep `remove_unless_leased` from this path, until the exit or this process's end.

        It yields False only if the lease is taken. Where there are no locks, it does nothing.
        """
        descriptor, is_free = None, True
        try:
            if self.is_local:
                descriptor = os.open(self.path, os.O_RDONLY)
                fcntl.flock(descriptor, mode)
        except OSError as error:
            is_free = not isinstance(error, BlockingIOError)
        try:
            yield is_free
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def remove_unless_leased(self) -> None:
        with self.leased(fcntl.LOCK_EX | fcntl.LOCK_NB) as is_free, suppress(FileNotFoundError):
            if is_free:
                self.remove()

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


def _unchained(url: str) -> tuple[Any, str]:
    kind = fsspec.get_filesystem_class(url.partition("://")[0])
    settings = json.dumps(kind._get_kwargs_from_urls(url))
    return _file_system(kind, settings, os.getpid()), kind._strip_protocol(url)


@cache
def _file_system(kind: Any, settings: str, process: int) -> Any:
    """An instance of our own, which caches no listings: other ranks write to the same folders."""
    fs = kind(skip_instance_cache=True, **json.loads(settings))
    fs.dircache.use_listings_cache = False
    return fs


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
        for other, its_name in MANIFESTS.items():
            if other != kind and Location.of(f"{folder or '.'}/{its_name}").exists():
                raise UserError(f"{folder} is a distkge {other}, and no {kind}") from None
        raise UserError(f"{folder} is not a finished distkge {kind}: it has no {name}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} is damaged: {error}") from error
    if version > FORMATS[kind]:
        raise UserError(f"{file} has format {version}, from a later release; upgrade distkge")
    return manifest
