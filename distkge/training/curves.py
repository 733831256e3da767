"""Logs a run's curves for TensorBoard."""

import io
import time
from typing import Any

from distkge.support.errors import UserError
from distkge.support.storage import Location

CURVES = ("loss", "valid_mrr", "edges_per_second")


class Curves:
    def __init__(self, run: Location, enabled: bool) -> None:
        self._file = run / "tensorboard/events.out.tfevents.distkge" if enabled else None
        self._times: dict[int, float] = {}
        if enabled:
            try:
                import tensorboard  # noqa: F401
            except ImportError:
                raise UserError(
                    "--tensorboard needs it installed: pip install tensorboard"
                ) from None

    def show(self, metrics: list[dict[str, Any]]) -> None:
        """Write the whole history, so that a resumed run has one point an epoch."""
        if not self._file:
            return
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.summary.writer.record_writer import RecordWriter

        content = io.BytesIO()
        records = RecordWriter(content)
        for line in metrics:
            values = [Summary.Value(tag=k, simple_value=line[k]) for k in CURVES if k in line]
            when = self._times.setdefault(line["epoch"], time.time())
            event = Event(wall_time=when, step=line["epoch"], summary=Summary(value=values))
            records.write(event.SerializeToString())
        # Written in place: TensorBoard keeps the file open, and would not see a new one.
        self._file.fs.makedirs(self._file.path.rpartition("/")[0], exist_ok=True)
        self._file.fs.pipe_file(self._file.path, content.getvalue())
