"""`caffelite get_image_size`: the `name_size_file` of a test set."""

import argparse
import os

from ..data.detection.pairs import Pair, read_pairs, stem
from ..data.images import load_image
from ..data.lists import folder_prefix, read_image_list
from ..data.workers import Workers
from ..errors import DataError, logger
from ..process.files import write_file
from .flags import Parser
from .inspecting import refuse_to_overwrite


def configure(parser: Parser) -> None:
    parser.add_argument("root", help="the folder that the listed names start from")
    parser.add_argument("list", help="a text file with lines of `picture annotation`")
    parser.add_argument("out", help="the file to write, with lines of `name height width`")
    parser.flag("name_id_file", default="", metavar="FILE", help="lines of `name id`, to write ids for the names")


def run(options: argparse.Namespace) -> None:
    refuse_to_overwrite(options.out, options.list, *filter(None, [options.name_id_file]))
    root = folder_prefix(options.root)
    ids = {name: id for name, id, _ in read_image_list(options.name_id_file)} if options.name_id_file else None

    def line(pair: Pair) -> str:
        name = stem(pair.picture)
        try:
            if ids is not None and name not in ids:
                raise DataError(f"{options.name_id_file} has no id for {name[:200]!r}")
            _, height, width = load_image(root + pair.picture, "colour").shape
        except DataError as error:
            raise DataError(f"{options.list}: line {pair.line}: {root}{pair.picture[:500]}: {error}") from None
        return f"{name if ids is None else ids[name]} {height} {width}\n"

    with Workers() as workers:
        lines = workers.map(line, read_pairs(options.list))
    write_file(options.out, os.fsencode("".join(lines)))
    logger.info("Processed %d files.", len(lines))
