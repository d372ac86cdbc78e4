"""`caffelite upgrade_net_proto_text`: an old prototxt in today's form."""

import argparse

from google.protobuf import text_format

from ..proto.files import write_file
from ..proto.text import read_prototxt
from ..proto.upgrade import upgrade
from .flags import Parser


def configure(parser: Parser) -> None:
    parser.add_argument("old", help="the file to read")
    parser.add_argument("new", help="the file to write")


def run(options: argparse.Namespace) -> None:
    prototxt = read_prototxt(options.old)
    upgrade(prototxt)
    write_file(options.new, text_format.MessageToString(prototxt.net, as_utf8=True).encode())
