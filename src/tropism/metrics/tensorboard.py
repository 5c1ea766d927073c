"""Writes rows of metrics as TensorBoard events."""

import time
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import RecordWriter

from tropism.metrics.accumulator import MetricsRow

PATTERN = "events.out.tfevents.*.tropism"


class TensorBoardWriter:
    """Writes an event file that replaces earlier ones, so a resumed run shows no step twice.

    It uses tensorboardX's records and not its writer, whose thread would hide a full disk.
    """

    def __init__(self, folder: Path, seconds: float) -> None:
        for old in folder.glob(PATTERN):
            old.unlink()
        now = time.time()
        self._start = now - seconds  # `seconds` of training have passed. This dates earlier rows.
        self._writer = RecordWriter(str(folder.absolute() / PATTERN.replace("*", f"{now:.0f}")))
        self._write(Event(wall_time=self._start, file_version="brain.Event:2"))
        # This tells a TensorBoard that is already open to forget the earlier file.
        self._write(Event(wall_time=self._start, session_log=SessionLog(status=SessionLog.START)))

    def add(self, row: MetricsRow) -> None:
        event = Event(wall_time=self._start + (row.get("seconds") or 0), step=row["steps"])
        for name, value in row.items():
            if value is not None and name != "steps":
                event.summary.value.add(tag=name, simple_value=value)
        self._write(event)

    def _write(self, event: Event) -> None:
        self._writer.write(event.SerializeToString())

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
