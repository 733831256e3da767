"""Finds the parts of each split in whatever the user named."""

import glob
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

from distkge.data.dataset import SPLITS
from distkge.importing.downloads import BENCHMARKS, download, unpack_benchmark
from distkge.importing.nodes import NODE_FILE, is_node_table
from distkge.importing.ogb import is_ogb, ogb_parts
from distkge.importing.options import ImportOptions
from distkge.importing.readers.columns import known_roles
from distkge.importing.readers.files import File
from distkge.importing.readers.openke import OpenKEFile
from distkge.importing.readers.rows import Part
from distkge.importing.readers.tables import InMemory
from distkge.support.console import say
from distkge.support.declare import suggestion
from distkge.support.errors import UserError
from distkge.support.storage import MARKER, Location, PathLike

Parts = dict[str, list[Part]]
NODES = "nodes"  # among the parts, beside the splits
FEW_FILES = 32
SPLIT_WORDS = {"training": "train", "dev": "valid", "val": "valid", "validation": "valid"}
SPLIT_WORDS |= {"testing": "test"} | {split: split for split in SPLITS}
WORD = f"({'|'.join(SPLIT_WORDS)})"
# train.tsv, wiki_train.txt, train-00000-of-00004.parquet, train/ and split=train/
SPLIT_NAME = re.compile(rf"(?:.*[-_.= ])?{WORD}(?:[-_]?\d+(?:-of-\d+)?)?(?:\..*)?")
# Failing those, train_data.csv or trainset.txt. Beside train.txt, test_negatives.txt is no split.
LOOSE_SPLIT_NAME = re.compile(rf"(?:.*[-_.= ])?{WORD}(?:set|data|triples)?(?:[-_. ].*)?")
HIDDEN = re.compile(r"[._].*|.*\.crc|thumbs\.db|desktop\.ini")  # the markers of other tools
PAPERWORK = re.compile(
    r".*\.md|(.*[-_/])?(readme|licen[cs]e)(\.txt)?|(.*/)?(dataset_dict|dataset_info|state)\.json"
)
NOT_TRIPLES = re.compile(r"\.(py|sh|ipynb|log|ya?ml|toml|pickle|pkl|npy|pt)")  # such as train.py


@contextmanager
def find_parts(source: Any, options: ImportOptions) -> Iterator[Parts]:
    """The parts of train, and of the other splits that are given. Downloads last until the exit."""
    with tempfile.TemporaryDirectory(prefix="distkge-") as scratch:
        parts = _of_source(source, options, scratch)
        for split in ("valid", "test"):
            if (given := getattr(options, split)) is not None:
                is_path = isinstance(given, str)
                files = (
                    [*_data(_files(given, scratch)).values()] if is_path else [InMemory.of(given)]
                )  # type: ignore[list-item]
                _give(parts, split, files)
        if options.labels:
            _give(parts, NODES, [*_data(_files(options.labels, scratch)).values()])
        if not parts.get("train"):
            raise UserError(f"{source} has no train triples, only valid or test")
        yield parts


@contextmanager
def node_files(source: PathLike) -> Iterator[list[File]]:
    with tempfile.TemporaryDirectory(prefix="distkge-") as scratch:
        yield [*_data(_files(os.fspath(source), scratch)).values()]


def split_files(folder: PathLike, split: str) -> list[str]:
    """The files of a folder that are named for a split."""
    with tempfile.TemporaryDirectory(prefix="distkge-") as scratch:
        parts, _ = _named_splits(_files(os.fspath(folder), scratch), LOOSE_SPLIT_NAME)
    if split not in parts:
        raise UserError(f"{folder} has no file that is named for the {split} split")
    return [part.name for part in parts[split]]


def _give(parts: Parts, role: str, files: Sequence[Part]) -> None:
    """A file that a folder or glob took in has only the role that an option gives it."""
    for key in list(parts):
        if key != "valid" or role != "test" or parts[key] != files:  # one file may be both
            parts[key] = [part for part in parts[key] if part not in files]
        if not parts[key]:
            del parts[key]
    parts[role] = list(files)


def _of_source(source: Any, options: ImportOptions, scratch: str) -> Parts:
    if isinstance(source, Location):
        source = str(source)
    if not isinstance(source, str | os.PathLike):
        return {"train": [InMemory.of(source)]}
    path = os.fspath(source)
    is_name = not os.path.exists(path) or os.path.exists(os.path.join(path, MARKER))  # as --out
    if path == "demo" and is_name:
        from distkge.data.demo import demo_splits

        return {split: [InMemory.of(triples)] for split, triples in demo_splits().items()}
    if path.lower() in BENCHMARKS and is_name:
        return {split: [file] for split, file in unpack_benchmark(path.lower(), scratch).items()}

    files = _files(path, scratch)
    if "train2id.txt" in files:
        return OpenKEFile.splits(files)
    if is_ogb(files):
        return {split: [part] for split, part in ogb_parts(files).items()}
    files = _data(files)
    # Parts of one table are alike, so many of them are not each looked into.
    suspects = [x for x in files if len(files) <= FEW_FILES or NODE_FILE.fullmatch(x.lower())]
    suspects = [x for x in suspects if x.partition(".")[0] not in SPLITS]
    nodes = [x for x in suspects if len(files) > 1 and is_node_table(x, files[x], options)]
    if not 0 < len(nodes) < len(files):
        return _by_split(files)
    say(f"Read as entities, and not as edges: {', '.join(nodes[:5])}")
    tables: list[Part] = [files.pop(name) for name in nodes]
    return _by_split(files) | {NODES: tables}


def _files(path: str, scratch: str) -> dict[str, File]:
    """The files of a path, each with its name below the folder or the glob's fixed start."""
    if re.match("https?://", path):
        return {"": download(path, scratch)}
    place = Location.of(path)
    try:
        if place.fs.isfile(place.path):
            return {"": File(place, path)}
        if place.fs.isdir(place.path):
            root, found = place.path, _walk(place)
        elif glob.has_magic(path):
            root = re.split(r"[*?\[]", place.path)[0].rpartition("/")[0]
            matches = [Location(place.fs, match) for match in place.fs.glob(place.path)]
            found = [file for match in matches for file in _walk(match)]
        else:
            hint = suggestion(path, ["demo", *BENCHMARKS])
            raise UserError(f"{path}: no such file or folder{hint}")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error}") from error
    named = {file.path[len(root) :].lstrip("/"): file for file in found}
    if MARKER in named:
        raise UserError(
            f"{path} is distkge's own output, or an import that did not finish; "
            "give the triples that it was made from"
        )
    # What distkge wrote inside the folder is not input.
    ours = tuple(name.removesuffix(MARKER) for name in named if name.endswith(f"/{MARKER}"))
    files = {
        name: _in_folders(name, file)
        for name, file in sorted(named.items())
        if not name.startswith(ours)
        and not any(HIDDEN.fullmatch(step.lower()) for step in name.split("/"))
    }
    if all(PAPERWORK.fullmatch(name.lower()) for name in files):
        raise UserError(f"{path} has no files of triples")
    return files


def _in_folders(name: str, place: Location) -> File:
    """With the columns that its KEY=VALUE/ folders stand for, as Spark and Hive write them."""
    keys = [(key, unquote(value)) for key, value in re.findall(r"([^/=]+)=([^/]*)(?=/)", name)]
    at = known_roles([key for key, _ in keys]).get("relation")
    is_split = at is not None and keys[at][1].lower() in SPLIT_WORDS
    return File(place, str(place), tuple(keys), None if at is None or is_split else keys[at][1])


def _walk(place: Location) -> list[Location]:
    """The files at or below a path. Unlike fsspec's `find`, this follows links to folders."""
    if not place.fs.isdir(place.path):
        return [place]
    names = [name for name in place.children() if name == MARKER or not name.startswith(".")]
    return [file for name in names for file in _walk(place / name)]


def _data(files: dict[str, File]) -> dict[str, File]:
    _leave_out([name for name in files if PAPERWORK.fullmatch(name.lower())])
    return {name: file for name, file in files.items() if not PAPERWORK.fullmatch(name.lower())}


def _leave_out(names: list[str]) -> None:
    if names:
        say(f"Not read: {', '.join(names[:5])}" + f" and {len(names) - 5} more" * (len(names) > 5))


def _by_split(files: dict[str, File]) -> Parts:
    """Files named for splits are those splits. Otherwise all are parts of one table."""
    parts, others = _named_splits(files, SPLIT_NAME)
    if "train" not in parts:
        loose, rest = _named_splits(files, LOOSE_SPLIT_NAME)
        if "train" not in loose:
            for split, its_files in parts.items():
                say(f"{its_files[0].name} is read as the {split} split, by its name.")
            return parts | {"train": [files[name] for name in others]}
        parts, others = loose, rest
    _leave_out(others)
    return parts


def _named_splits(files: dict[str, File], pattern: re.Pattern) -> tuple[Parts, list[str]]:
    """The files whose path names a split, and the names of the others."""
    parts: Parts = {}
    others, only_arrays = [], all(file.suffix == ".npy" for file in files.values())
    for name, file in files.items():
        words = [found[1] for step in name.lower().split("/") if (found := pattern.fullmatch(step))]
        if words and (only_arrays or not NOT_TRIPLES.fullmatch(file.suffix)):
            parts.setdefault(SPLIT_WORDS[words[-1]], []).append(file)
        else:
            others.append(name)
    return parts, others
