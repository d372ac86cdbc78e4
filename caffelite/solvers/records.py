"""A run's displays and test results as files: CSV, and TensorBoard's events."""

import csv
import importlib.util
import io
import os
import socket
import struct
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import EngineError, ModelError, logger
from ..process.files import read_file, write_file
from .report import Display
from .scores import TestResult

_HEADER = ["iteration", "name", "value"]


class Record:
    """A file that grows. A failed write must not end training, so its bytes wait for the next one."""

    def __init__(self, path: str, start: bytes) -> None:
        write_file(path, start)
        self._path, self._waiting, self._warned = path, bytearray(), False

    def _encode(self, iteration: int, values: Mapping[str, float]) -> bytes:
        raise NotImplementedError

    def display(self, shown: Display) -> None:
        self._append(self._encode(shown.iteration, {"train/loss": shown.loss, "train/lr": shown.lr}))

    def test(self, result: TestResult) -> None:
        values = {f"test{result.net}/loss": result.loss}
        for name, array in result.scores.items():
            for at, value in enumerate(np.ravel(array).tolist()):
                values[f"test{result.net}/output/{name}" + f"/{at}" * (np.size(array) > 1)] = value
        self._append(self._encode(result.iteration, values))

    def close(self) -> None:
        self._append(b"")
        if self._waiting:
            logger.warning("%s: lacks its last %d bytes, which could not be written", self._path, len(self._waiting))

    def _append(self, content: bytes) -> None:
        self._waiting += content
        try:
            with open(self._path, "ab", buffering=0) as file:
                while self._waiting:
                    del self._waiting[: file.write(self._waiting)]
        except OSError as error:
            if not self._warned:
                logger.warning("%s: cannot be written: %s. Training goes on", self._path, error.strerror)
            self._warned = True


class CsvRecord(Record):
    """The rows of an earlier run stay, up to the iteration that this one starts at."""

    def __init__(self, path: str, first_iteration: int) -> None:
        super().__init__(path, _csv([_HEADER, *_rows_before(path, first_iteration)]))

    def _encode(self, iteration: int, values: Mapping[str, float]) -> bytes:
        return _csv((iteration, name, f"{value:.9g}") for name, value in values.items())


def _csv(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


def _rows_before(path: str, iteration: int) -> list[list[str]]:
    text = read_file(path).decode("utf-8-sig", errors="replace") if os.path.isfile(path) else ""
    reader, rows = csv.reader(io.StringIO(text, newline=None)), []
    try:
        filled = (cells for row in reader if any(cells := [cell.strip() for cell in row]))
        if next(filled, _HEADER) != _HEADER:
            raise ModelError(f"{path}: exists, and does not start with {','.join(_HEADER)}; name another file")
        for row in filled:
            rows.append((reader.line_num, row))
    except csv.Error as error:
        raise ModelError(f"{path}: exists, and is no CSV file ({error}); name another file") from None
    if rows and len(rows[-1][1]) < len(_HEADER):  # cut short by a full disk
        rows.pop()
    for line, row in rows:
        if not row[0].isdecimal():
            raise ModelError(f"{path}:{line}: {row[0]!r} is no iteration")
    return [row for _, row in rows if int(row[0]) < iteration]


class EventRecord(Record):
    """A new file in the folder. It tells TensorBoard to forget what earlier ones hold from its first iteration on.

    tensorboardX's own writer is not used: on a full disk its thread dies, and then training would wait for it.
    """

    def __init__(self, folder: str, first_iteration: int) -> None:
        if not importlib.util.find_spec("tensorboardX"):
            raise EngineError(
                'events need tensorboardX: install the tensorboard extra (in a clone: pip install ".[tensorboard]")'
            )
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise ModelError(f"{folder}: cannot be made a folder: {error.strerror}") from None
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        start = _event(file_version="brain.Event:2") + _event(step=first_iteration, session_log={"status": "START"})
        super().__init__(str(Path(folder, name)), start)

    def _encode(self, iteration: int, values: Mapping[str, float]) -> bytes:
        scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
        return _event(step=iteration, summary={"value": scalars})


def _event(**fields: Any) -> bytes:
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    content = Event(wall_time=time.time(), **fields).SerializeToString()
    return b"".join(
        part + struct.pack("<I", masked_crc32c(part)) for part in (struct.pack("<Q", len(content)), content)
    )
