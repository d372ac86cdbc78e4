"""`caffelite convert_annoset`: a database for AnnotatedData, from a list of pictures and their annotations."""

import argparse
import os
from collections.abc import Sequence

import numpy as np

from ..data.detection.annotation_files import AnnotationReader
from ..data.detection.label_maps import labels_by_name
from ..data.detection.objects import annotated_record
from ..data.detection.pairs import Pair, read_pairs
from ..data.images import ENCODINGS, MOST_PIXELS, checked_size, decode_image, encode_image, extension_of, read_bytes
from ..data.lists import folder_prefix, read_image_list
from ..data.resize import Axis, resample, resize
from ..data.workers import Workers
from ..data.writing import new_database
from ..devices.formats import Array, Shape
from ..errors import DataError, ModelError, logger
from ..process.randomness import generator
from .conversion import add_backend, add_image_flags, progress
from .flags import Parser

_AT_ONCE = 32  # pictures in memory


def configure(parser: Parser) -> None:
    parser.add_argument("root", help="the folder that the listed names start from")
    parser.add_argument("list", help="a text file with lines of `picture annotation`, or of `picture label`")
    parser.add_argument("database", help="the folder to make")
    parser.flag("anno_type", choices=("classification", "detection"), default="classification", help="(classification)")
    parser.flag("label_type", type=str.lower, choices=("xml", "json", "txt"), default="xml", help="VOC, COCO or text")
    parser.flag("label_map_file", default="", metavar="FILE", help="the classes, as create_label_map writes them")
    parser.switch("check_label", "fail if the label map has a name twice")
    add_image_flags(parser)
    parser.flag("min_dim", type=int, default=0, metavar="N", help="or scale each picture so that its short side is N")
    parser.flag("max_dim", type=int, default=0, metavar="N", help="but its long side is at most N")
    add_backend(parser)


def _resized(image: Array, options: argparse.Namespace) -> Array:
    if options.resize_height:
        return resize(image, options.resize_height, options.resize_width)
    sides = image.shape[1:]
    factor = min(options.min_dim / min(sides) or 1, options.max_dim / max(sides) or np.inf)
    down, across = (Axis(max(round(side * factor), 1), factor) for side in sides)
    if down.length * across.length > MOST_PIXELS:
        raise DataError(f"--min_dim would make it {across.length} x {down.length}; the limit is {MOST_PIXELS} pixels")
    return image if factor == 1 else resample(image, down, across)


def _file_to_store(content: bytes, image: Array, name: str, options: argparse.Namespace) -> bytes | None:
    if not (options.encoded or options.encode_type):
        return None
    own = extension_of(os.path.basename(name))
    wanted = options.encode_type or own
    # A file is kept only if the layer will see in it what the boxes were drawn on: upright, and with these channels.
    if ENCODINGS.get(wanted) != ENCODINGS.get(own) or not np.array_equal(decode_image(content, "as stored"), image):
        return encode_image(image, wanted if wanted in ENCODINGS else "png")
    return content


def _annotation_reader(options: argparse.Namespace) -> AnnotationReader | None:
    if options.anno_type != "detection":
        return None
    if not options.label_map_file and options.label_type != "txt":
        raise ModelError(f"--label_type={options.label_type} names its classes, so it needs --label_map_file")
    labels = labels_by_name(options.label_map_file, options.check_label) if options.label_map_file else None
    return AnnotationReader(options.label_type, labels, options.label_map_file)


def _entries(options: argparse.Namespace, root: str) -> Sequence[Pair]:
    """For classification, the annotation is the label."""
    if options.anno_type != "detection":
        try:
            return [Pair(name, str(label), line) for name, label, line in read_image_list(options.list)]
        except DataError as error:
            raise DataError(f"{error}{'; for boxes, give --anno_type=detection' * ('label' in str(error))}") from None
    pairs = read_pairs(options.list)
    missing = [pair for pair in pairs if not os.path.lexists(root + pair.annotation)]
    if len(missing) == len(pairs):
        raise DataError(
            f"{options.list}: none of its annotations exists; the first is {root}{pairs[0].annotation[:500]}"
        )
    for _, name, line in missing:
        logger.warning("%s: line %d: there is no %s%s, so the picture has no boxes", options.list, line, root, name)
    return pairs


def run(options: argparse.Namespace) -> None:
    size = checked_size(options.resize_height, options.resize_width, "--resize_height and --resize_width")
    limits = options.min_dim, options.max_dim
    if not 0 <= min(limits) <= max(limits) < 2**31 or (size and any(limits)):
        raise ModelError(f"--min_dim and --max_dim are {limits}; give sizes, or --resize_height and --resize_width")
    root, annotations = folder_prefix(options.root), _annotation_reader(options)
    entries, first_shape = _entries(options, root), None
    if options.shuffle:
        entries = [entries[at] for at in generator().permutation(len(entries))]

    def place(entry: Pair) -> str:
        return f"{options.list}: line {entry.line}: {root}{entry.picture[:500]}"

    def convert(entry: Pair) -> tuple[bytes, Shape] | DataError:
        """A picture that cannot be read is skipped, as in the fork. A bad annotation stops everything."""
        try:
            content = read_bytes(root + entry.picture)
            original = decode_image(content, "grey" if options.gray else "colour")
            image = _resized(original, options)
            file = _file_to_store(content, image, entry.picture, options)
        except DataError as error:
            return DataError(f"{place(entry)}: {error}")
        if annotations is None:
            return annotated_record(image, file, int(entry.annotation), None), image.shape
        path, (_, height, width) = root + entry.annotation, original.shape
        boxes = annotations.boxes(path, entry.picture, width, height) if os.path.lexists(path) else []
        return annotated_record(image, file, -1, boxes), image.shape

    logger.info("A total of %d images.", len(entries))
    groups = (entries[at : at + _AT_ONCE] for at in range(0, len(entries), _AT_ONCE))
    with (
        new_database(options.database, options.backend) as database,
        Workers() as workers,
        progress((result for group in groups for result in workers.map(convert, group)), len(entries)) as results,
    ):
        for number, (entry, result) in enumerate(zip(entries, results)):
            if isinstance(result, DataError):
                logger.warning("Skipping %s", result)
                continue
            record, shape = result
            first_shape = first_shape or shape
            if options.check_size and shape != first_shape:
                raise DataError(f"{place(entry)}: has shape {shape}, but the first picture has {first_shape}")
            database.put(f"{number:08d}_{entry.picture}", record)
    logger.info("Processed %d files.", database.count)
    if database.count < len(entries):
        logger.warning("Skipped %d of the %d images.", len(entries) - database.count, len(entries))
