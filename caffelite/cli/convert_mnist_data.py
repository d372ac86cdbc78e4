"""`caffelite convert_mnist_data`: a database from IDX files."""

import argparse

import numpy as np

from ..data.idx import open_idx
from ..data.records import record_of
from ..data.writing import new_database
from ..errors import DataError, logger
from .conversion import add_backend, progress
from .flags import Parser


def configure(parser: Parser) -> None:
    parser.add_argument("images", help="an IDX file of images, plain or gzipped")
    parser.add_argument("labels", help="an IDX file of labels, plain or gzipped")
    parser.add_argument("database", help="the folder to make")
    add_backend(parser)


def run(options: argparse.Namespace) -> None:
    with open_idx(options.images, axes=3) as images, open_idx(options.labels, axes=1) as labels:
        if images.count != labels.count:
            raise DataError(f"{options.images} has {images.count} images, but {options.labels} {labels.count} labels")
        logger.info("A total of %d items.", images.count)
        logger.info("Rows: %d Cols: %d", *images.shape)
        with (
            new_database(options.database, options.backend) as database,
            progress(zip(images, labels, strict=True), images.count) as pairs,
        ):
            for pixels, label in pairs:
                image = np.frombuffer(pixels, np.uint8).reshape(1, *images.shape)
                database.put(f"{database.count:08d}", record_of(image, label[0]))
    logger.info("Processed %d files.", database.count)
