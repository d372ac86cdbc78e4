"""`caffelite convert_imageset`: a database from a list of images."""

import argparse
import itertools
import os
from collections.abc import Iterator

from ..data.image_readers import ImageList
from ..data.images import ENCODINGS, checked_size, decode_image, encode_image, extension_of, read_bytes
from ..data.lists import ListedImage
from ..data.records import encoded_record_of, record_of
from ..data.workers import Workers
from ..data.writing import new_database
from ..devices.formats import Shape
from ..errors import DataError, logger
from ..process.randomness import generator
from .conversion import add_backend, add_image_flags, progress
from .flags import Parser

_AT_ONCE = 32  # images in memory

Converted = tuple[bytes, Shape] | DataError


def configure(parser: Parser) -> None:
    parser.add_argument("root", help="the folder that the listed names start from")
    parser.add_argument("list", help="a text file with lines of `name label`")
    parser.add_argument("database", help="the folder to make")
    add_image_flags(parser)
    parser.flag("label_size", type=int, default=0, metavar="N", help="each line ends in this many real-valued labels")
    add_backend(parser)


def _convert(images: ImageList, entry: ListedImage, options: argparse.Namespace) -> tuple[bytes, Shape]:
    image = images.load(entry)
    if not (options.encoded or options.encode_type):
        return record_of(image, entry.label), image.shape
    own = extension_of(os.path.basename(entry.name))
    wanted = options.encode_type or own
    with images.blame(entry):
        if not options.resize_height and ENCODINGS.get(wanted) == ENCODINGS.get(own):
            content = read_bytes(images.path(entry))
            if not options.gray or len(decode_image(content, "as stored")) == 1:  # the file will do as it is
                return encoded_record_of(content, entry.label), image.shape
        return encoded_record_of(
            encode_image(image, wanted if wanted in ENCODINGS else "png"), entry.label
        ), image.shape


def _convert_all(images: ImageList, options: argparse.Namespace, workers: Workers) -> Iterator[Converted]:
    def attempt(entry: ListedImage) -> Converted:
        try:
            return _convert(images, entry, options)
        except DataError as error:
            return error

    groups = (images.entries[at : at + _AT_ONCE] for at in range(0, len(images.entries), _AT_ONCE))
    return itertools.chain.from_iterable(workers.map(attempt, group) for group in groups)


def run(options: argparse.Namespace) -> None:
    size = checked_size(options.resize_height, options.resize_width, "--resize_height and --resize_width")
    if not 0 <= options.label_size < 2**32:
        raise DataError(f"--label_size is {options.label_size}; it must count the labels on a line")
    images = ImageList(options.list, options.root, "grey" if options.gray else "colour", size, options.label_size)
    entries, first_shape = images.entries, None
    if options.shuffle:
        entries[:] = [entries[at] for at in generator().permutation(len(entries))]
    logger.info("A total of %d images.", len(entries))
    with (
        new_database(options.database, options.backend) as database,
        Workers() as workers,
        progress(_convert_all(images, options, workers), len(entries)) as results,
    ):
        for number, (entry, result) in enumerate(zip(entries, results)):
            if isinstance(result, DataError):
                logger.warning("Skipping %s", result)
                continue
            record, shape = result
            first_shape = first_shape or shape
            if options.check_size and shape != first_shape:
                raise DataError(f"{images.place(entry)}: has shape {shape}, but the first image has {first_shape}")
            database.put(f"{number:08d}_{entry.name}", record)
    logger.info("Processed %d files.", database.count)
    if database.count < len(entries):
        logger.warning("Skipped %d of the %d images.", len(entries) - database.count, len(entries))
