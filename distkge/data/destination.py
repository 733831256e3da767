"""The folder that a dataset is made in, by an import or by the generator."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from filelock import FileLock, Timeout

from distkge.data.dataset import MANIFEST, SPLITS, Dataset
from distkge.support.console import say
from distkge.support.errors import UserError
from distkge.support.storage import Location, claim


def make_once(folder: Location, input: Callable[[], str], make: Callable[[], Dataset]) -> Dataset:
    """Make a dataset, or open the one that the folder already holds for the same input."""
    try:
        claim(folder, "dataset")
        with _locked(folder):
            if (folder / MANIFEST).exists():
                return _finished(folder, input())
            _remove_unfinished(folder)
            return make()
    except Timeout:
        raise UserError(f"another import is writing to {folder}; wait for it") from None
    except OSError as error:  # the readers report their own
        raise UserError(f"cannot write {folder}: {error}") from error


def _locked(folder: Location) -> AbstractContextManager:
    if not folder.is_local or (folder / MANIFEST).exists():  # a finished one may be read-only
        return nullcontext()
    return FileLock((folder / ".lock").path, timeout=0)


def _finished(folder: Location, input: str) -> Dataset:
    dataset = Dataset(folder)
    if dataset.manifest["input"] != input:
        raise UserError(
            f"{folder} holds a dataset made from other input or options; "
            "choose another --out, or delete that folder"
        )
    say(f"{folder} is already prepared from this input.")
    return dataset


def _remove_unfinished(folder: Location) -> None:
    """Delete the parts that an interrupted writer left, and their drafts."""
    for name in (*SPLITS, "entities"):
        for file in (folder / name).children():
            if re.fullmatch(r"\.?part-\d{5}\.parquet(\.\w+\.tmp)?", file):
                (folder / name / file).remove()
