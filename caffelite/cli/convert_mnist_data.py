"""`caffelite convert_mnist_data`: a database from IDX files."""

import argparse

import numpy as np

from ..data.idx import open_labelled
from ..data.records import record_of
from ..data.writing import new_database
from ..errors import logger
from .conversion import add_backend, progress
from .flags import Parser


def configure(parser: Parser) -> None:
    parser.add_argument("images", help="an IDX file of images, plain or gzipped")
    parser.add_argument("labels", help="an IDX file of labels, plain or gzipped")
    parser.add_argument("database", help="the folder to make")
    add_backend(parser)


def run(options: argparse.Namespace) -> None:
    with (
        open_labelled(options.images, options.labels) as (images, labels),
        new_database(options.database, options.backend) as database,
        progress(zip(images, labels, strict=True), images.count) as pairs,
    ):
        for pixels, label in pairs:
            image = np.frombuffer(pixels, np.uint8).reshape(1, *images.shape)
            database.put(f"{database.count:08d}", record_of(image, label[0]))
    logger.info("Processed %d files.", database.count)
