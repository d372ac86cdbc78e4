"""`caffelite create_label_map`: a label map from a list of class names."""

import argparse

from google.protobuf import text_format

from ..data.lists import read_lines, whole_number
from ..errors import DataError, logger
from ..process.files import write_file
from ..proto import caffe_pb2
from .flags import Parser
from .inspecting import refuse_to_overwrite


def configure(parser: Parser) -> None:
    parser.add_argument("names", metavar="MAP", help="a text file with lines of `name [label [display name]]`")
    parser.add_argument("out", metavar="OUT", help="the label map to write")
    parser.switch("include_background", "add none_of_the_above as class 0")
    parser.flag("delimiter", default=" ", metavar="CHARACTERS", help="any of which ends a field (a space)")


def _fields(text: str, delimiters: str) -> list[str]:
    """The display name is the rest of the line."""
    if not delimiters.strip(" "):
        return text.split(None, 2)
    unified = text.translate(dict.fromkeys(map(ord, delimiters), delimiters[0]))
    return [field.strip() for field in unified.split(delimiters[0], 2)]


def run(options: argparse.Namespace) -> None:
    refuse_to_overwrite(options.out, options.names)
    label_map, numbered = caffe_pb2.LabelMap(), None
    lines: dict[str, int] = {}
    if options.include_background:
        label_map.item.add(name="none_of_the_above", label=0, display_name="background")
    for number, text in read_lines(options.names):
        place, (name, *rest) = f"{options.names}: line {number}", _fields(text, options.delimiter)
        if any("\udc80" <= character <= "\udcff" for character in text):
            raise DataError(f"{place}: {text[:200]!r} is not UTF-8")
        if (label := whole_number(rest[0]) if rest else len(label_map.item)) is None or label < 0 or not name:
            hint = "for names with spaces, give another --delimiter"
            raise DataError(f"{place}: {text[:200]!r} is not a name and then a label from 0 on; {hint}")
        if numbered not in (None, bool(rest)):
            raise DataError(f"{place}: {text[:200]!r} has {'a' if rest else 'no'} label, unlike the lines before it")
        if name in lines:
            raise DataError(f"{place}: the name {name[:200]!r} is on line {lines[name]} too")
        if options.include_background and (label == 0 or name == "none_of_the_above"):
            raise DataError(f"{place}: {text[:200]!r} takes the place of the class that --include_background adds")
        lines[name], numbered = number, bool(rest)
        label_map.item.add(name=name, label=label, display_name=rest[1] if len(rest) > 1 else name)
    write_file(options.out, text_format.MessageToString(label_map, as_utf8=True).encode())
    logger.info("Wrote %d classes.", len(label_map.item))
