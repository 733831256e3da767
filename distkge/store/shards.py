"""A table on disk: immutable safetensors files, each for a range of ids."""

from bisect import bisect_right
from typing import Any

import numpy as np
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from distkge.parallel.group import Group
from distkge.support.errors import TrainingError, UserError
from distkge.support.storage import Location
from distkge.tables.reader import overlap

Shard = dict[str, Any]  # file, start, stop, bytes and xxh3, as a manifest lists them
FEW = 0.05  # of a shard's rows


class MissingShard(UserError):
    """It has been lost; or, where readers cannot hold a lease, a running job has replaced it."""


def write_shard(run: Location, folder: str, name: str, span: range, values: Tensor) -> Shard:
    written = write_tensors(run, f"{folder}/{name}-{span.start:010}.safetensors", {name: values})
    return {**written, "start": span.start, "stop": span.stop}


def write_tensors(run: Location, file: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Returns the file's entry for a manifest. A model's buffer may hold an infinite mask."""
    for name, values in tensors.items():
        ends = torch.stack(values.aminmax()) if values.numel() else values
        if (ends.isnan() if "/parameters" in file else ~ends.isfinite()).any():
            raise TrainingError(
                f"the {name} are no longer finite, so nothing was saved; lower --lr"
            )
    content = safetensors.torch.save({name: x.contiguous().cpu() for name, x in tensors.items()})
    (run / file).write(content)
    return {"file": file, "bytes": len(content), "xxh3": xxhash.xxh3_64_hexdigest(content)}


def read_tensors(run: Location, entry: dict[str, Any]) -> dict[str, Tensor]:
    file = run / entry["file"]
    try:
        content = file.read()
    except FileNotFoundError:
        raise MissingShard(f"{file} is missing; restore it from a copy of the run") from None
    if xxhash.xxh3_64_hexdigest(content) != entry["xxh3"]:
        fault = "cut off" if len(content) < entry["bytes"] else "altered"
        raise UserError(f"{file} is {fault}; restore it from a copy of the run")
    return safetensors.torch.load(content)


def saved_parameters(run: Location, snapshot: dict[str, Any], *parts: str) -> dict[str, Tensor]:
    """A snapshot's `parameters` or `parameters.state`, for a model that has them."""
    found = (read_tensors(run, snapshot[part]) for part in parts if part in snapshot)
    return {name: values for tensors in found for name, values in tensors.items()}


class SavedTable:
    """Reads any range of a saved table. Its `spans` are this worker's share of the shards.

    A shard is checked whenever it is read whole.
    """

    def __init__(self, run: Location, table: dict[str, Any], group: Group) -> None:
        self._run, self._shards, self._group = run, table["shards"], group
        self._starts = [shard["start"] for shard in self._shards]
        self._last: tuple[str, Tensor] | None = None
        self.count: int = self._shards[-1]["stop"]
        self.width: int = table["width"]

    def spans(self) -> list[range]:
        mine = self._group.share(len(self._shards))
        return [range(self._shards[i]["start"], self._shards[i]["stop"]) for i in mine]

    def read(self, span: range) -> Tensor:
        """Host memory, not to be written to."""
        pieces = []
        for shard in self._shards[bisect_right(self._starts, span.start) - 1 :]:
            start, common = shard["start"], overlap(span, range(shard["start"], shard["stop"]))
            if not common:
                break
            pieces.append(self._load(shard)[common.start - start : common.stop - start])
        none = torch.empty(0, self.width, dtype=torch.float32)
        return pieces[0] if len(pieces) == 1 else torch.cat([none, *pieces])

    def peek(self, span: range, places: np.ndarray) -> Tensor:
        """Some rows of one of the spans. If they are few they are read alone, and not checked."""
        shard, size = self._shards[bisect_right(self._starts, span.start) - 1], 4 * self.width
        if len(self._shards) > 1 and len(places) < FEW * len(span):
            file = self._run / shard["file"]
            starts = shard["bytes"] - size * (len(span) - places)  # the values end the file
            ranges = [file.path] * len(places), starts.tolist(), (starts + size).tolist()
            rows = file.fs.cat_ranges(*ranges, on_error="return")
            if all(isinstance(row, bytes) and len(row) == size for row in rows):
                values = torch.frombuffer(bytearray().join(rows), dtype=torch.float32)
                return values.view(-1, self.width)
        return self.read(span)[torch.from_numpy(places)]  # which names what is wrong with a file

    def _load(self, shard: Shard) -> Tensor:
        last = self._last
        if not last or last[0] != shard["file"]:
            (values,) = read_tensors(self._run, shard).values()
            last = self._last = shard["file"], values
        return last[1]
