"""`caffelite convert_mnist_siamese_data`: a database of random pairs of images, from IDX files."""

import argparse

import numpy as np

from ..data.idx import open_labelled
from ..data.records import record_of
from ..data.writing import new_database
from ..errors import logger
from ..process.randomness import generator
from .conversion import add_backend, progress
from .flags import Parser


def configure(parser: Parser) -> None:
    parser.add_argument("images", help="an IDX file of images, plain or gzipped")
    parser.add_argument("labels", help="an IDX file of labels, plain or gzipped")
    parser.add_argument("database", help="the folder to make")
    add_backend(parser, default="leveldb")  # Caffe's tool writes nothing else, and its nets expect that


def run(options: argparse.Namespace) -> None:
    with open_labelled(options.images, options.labels) as (image_file, label_file):
        images, labels, shape = list(image_file), list(label_file), (2, *image_file.shape)
    pairs = generator().integers(max(len(images), 1), size=(len(images), 2)).tolist()
    with new_database(options.database, options.backend) as database, progress(pairs, len(pairs), " pairs") as chosen:
        for first, second in chosen:
            pair = np.frombuffer(images[first] + images[second], np.uint8).reshape(shape)
            database.put(f"{database.count:08d}", record_of(pair, int(labels[first] == labels[second])))
    logger.info("Processed %d pairs.", database.count)
