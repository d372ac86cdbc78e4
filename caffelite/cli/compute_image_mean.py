"""`caffelite compute_image_mean`: the average of a database's images."""

import argparse
import os

import numpy as np

from ..data.databases import Database, each_record
from ..data.image_readers import parse_record
from ..data.records import RecordParser
from ..devices.formats import Array
from ..errors import DataError, logger
from ..process.files import write_file
from ..proto import caffe_pb2
from .conversion import add_backend, progress
from .flags import Parser


def configure(parser: Parser) -> None:
    parser.add_argument("database")
    parser.add_argument("output", nargs="?", help="the .binaryproto to write; without it, the means are only logged")
    add_backend(parser)


def _mean_of(database: Database) -> Array:
    parser, total, count = RecordParser(), None, 0
    with database.cursor() as cursor, progress(each_record(cursor), cursor.count) as records:
        for key, value in records:
            image, _ = parser.view(value) or parse_record(database, parser, (key, value))
            total = np.zeros(image.shape, np.float64) if total is None else total
            if image.shape != total.shape:
                raise DataError(f"{database.place(key)}: has shape {image.shape}, but the first has {total.shape}")
            with np.errstate(invalid="ignore"):
                total += image
            count += 1
    assert total is not None, "an empty database has no cursor"
    logger.info("Processed %d files.", count)
    return total / count


def run(options: argparse.Namespace) -> None:
    if options.output and not os.path.isdir(os.path.dirname(options.output) or "."):
        raise DataError(f"{options.output}: its folder does not exist")
    mean = _mean_of(Database(options.database, options.backend))
    channels, height, width = mean.shape
    if options.output:
        logger.info("Write to %s", options.output)
        blob = caffe_pb2.BlobProto(num=1, channels=channels, height=height, width=width, data=mean.ravel().tolist())
        write_file(options.output, blob.SerializeToString())
    logger.info("Number of channels: %d", channels)
    for channel, plane in enumerate(mean):
        logger.info("mean_value channel [%d]: %g", channel, plane.mean())
