"""Replaces the files that a folder's manifest lists. The old stay until the new are whole.

The new files are written to a draft inside the folder. Where the system can exchange two folders
in one step, a reader then sees the old set or the new one. Elsewhere the old files go, the
manifest first, before any new one comes, the manifest last.
"""

import ctypes
import fcntl
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from distkge.support.errors import UserError
from distkge.support.storage import MARKER, Location, claim, read_manifest, write_manifest

DRAFT = re.compile(r"\.draft-[0-9a-f]{12}")
PENDING = ".replacing.json"  # lists the files of both sets, while they change places one by one
AT_FDCWD, RENAME_EXCHANGE = -100, 2


class Replacement:
    def __init__(self, folder: Location, kind: str, manifest: str) -> None:
        self._folder, self._kind, self._manifest = folder, kind, manifest
        self.draft = folder / f".draft-{uuid.uuid4().hex[:12]}"

    @contextmanager
    def drafting(self) -> Iterator["Replacement"]:
        """Claim the folder, wait for any other writer, and clear what killed ones left."""
        claim(self._folder, self._kind)
        with (self._folder / MARKER).leased(fcntl.LOCK_EX):
            for name in filter(DRAFT.fullmatch, self._folder.children()):
                (self._folder / name).remove()
            if self._folder.is_local:
                shutil.rmtree(self._beside, ignore_errors=True)
            try:
                yield self
            finally:
                self.draft.remove()

    def commit(self) -> None:
        """Put the draft, which has its manifest, in the place of what was listed before."""
        new, old = self._listed(self.draft, self._manifest), self._listed(self._folder, PENDING)
        old += self._listed(self._folder, self._manifest)
        for name in sorted(set(new) - set(old)):
            if (self._folder / name).exists():
                raise UserError(f"{self._folder / name} is in the way, and is not ours; move it")
        if not self._exchange(old):
            self._move(old, new)

    @property
    def _beside(self) -> str:
        parent, name = os.path.split(os.path.realpath(self._folder.path))
        return os.path.join(parent, f".{name}.distkge-draft")

    def _listed(self, folder: Location, manifest: str) -> list[str]:
        """The files of a manifest, and then itself."""
        if not (folder / manifest).exists():
            return []
        names = read_manifest(folder / manifest, self._kind)["files"]
        return [*(name for name in names if ".." not in name.split("/")), manifest]

    def _exchange(self, old: list[str]) -> bool:
        """Swap whole folders. What the user has added is linked into the new one first."""
        folder, exchange = (
            os.path.realpath(self._folder.path),
            getattr(ctypes.CDLL(None), "renameat2", None),
        )
        if not (self._folder.is_local and exchange) or f"{os.getcwd()}/".startswith(f"{folder}/"):
            return False
        skipped = {os.path.join(folder, name) for name in [*old, os.path.basename(self.draft.path)]}
        try:
            shutil.copytree(self.draft.path, self._beside, copy_function=os.link)
            shutil.copytree(
                folder,
                self._beside,
                symlinks=True,
                ignore=lambda at, names: [x for x in names if os.path.join(at, x) in skipped],
                copy_function=os.link,
                dirs_exist_ok=True,
            )
            _remove_empty(self._beside, old)
            paths = os.fsencode(self._beside), os.fsencode(folder)
            return not exchange(AT_FDCWD, paths[0], AT_FDCWD, paths[1], RENAME_EXCHANGE)
        except OSError:  # a mount point, a parent that is not ours, or no hard links
            return False
        finally:
            shutil.rmtree(self._beside, ignore_errors=True)

    def _move(self, old: list[str], new: list[str]) -> None:
        write_manifest(self._folder / PENDING, self._kind, {"files": sorted({*old, *new})})
        for name in [self._manifest, *old]:
            if name != PENDING:
                (self._folder / name).remove()
        if self._folder.is_local:
            _remove_empty(self._folder.path, old)
        for name in new:
            (self.draft / name).move(self._folder / name)
        (self._folder / PENDING).remove()


def _remove_empty(folder: str, files: list[str]) -> None:
    """Remove the subfolders that these files lay in, unless they hold something else."""
    for name in {os.path.dirname(file) for file in files} - {""}:
        with suppress(OSError):
            os.rmdir(os.path.join(folder, name))
