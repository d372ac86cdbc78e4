"""`caffelite convert_cifar_data`: a training and a test database from CIFAR-10's binary files."""

import argparse
import contextlib
import os

import numpy as np

from ..data.databases import BACKENDS
from ..data.lists import reason
from ..data.records import record_of
from ..data.writing import new_database
from ..devices.formats import Array
from ..errors import DataError, logger
from .conversion import progress
from .flags import Parser

_RECORD = np.dtype([("label", np.uint8), ("image", np.uint8, (3, 32, 32))])
_CLASSES, _MOST_RECORDS = 10, 10_000  # in a file
_FILES = {"train": [f"data_batch_{number}.bin" for number in range(1, 6)], "test": ["test_batch.bin"]}


def configure(parser: Parser) -> None:
    parser.add_argument("input", help="the folder with data_batch_1.bin to data_batch_5.bin, and test_batch.bin")
    parser.add_argument("output", help="the folder in which to make cifar10_train_BACKEND and cifar10_test_BACKEND")
    parser.add_argument("backend", type=str.lower, choices=BACKENDS, help="the kind of database")


def _read(path: str) -> Array:
    try:
        with open(path, "rb") as file:
            content = file.read(_MOST_RECORDS * _RECORD.itemsize + 1)
    except OSError as error:
        pickled = os.path.exists(path.removesuffix(".bin"))
        hint = "; this folder has the Python version of CIFAR-10, and the binary version is needed" * pickled
        raise DataError(f"{path}: cannot be read: {reason(error)}{hint}") from None
    if not content or len(content) % _RECORD.itemsize:
        raise DataError(
            f"{path}: is truncated, or not CIFAR-10's: it must hold 1 to {_MOST_RECORDS} records of "
            f"{_RECORD.itemsize} bytes"
        )
    records = np.frombuffer(content, _RECORD)
    if records["label"][at := records["label"].argmax()] >= _CLASSES:
        raise DataError(f"{path}: record {at} has the label {records['label'][at]}; CIFAR-10's are 0 to {_CLASSES - 1}")
    return records


def run(options: argparse.Namespace) -> None:
    with contextlib.ExitStack() as stack:  # a bad file leaves neither database
        names = {part: os.path.join(options.output, f"cifar10_{part}_{options.backend}") for part in _FILES}
        databases = {part: stack.enter_context(new_database(name, options.backend)) for part, name in names.items()}
        for part, database in databases.items():
            for name in _FILES[part]:
                records = _read(os.path.join(options.input, name))
                with progress(records, len(records)) as each:
                    for label, image in each:
                        database.put(f"{database.count:05d}", record_of(image, int(label)))
            database.commit()
            logger.info("Processed %d %s images.", database.count, part)
