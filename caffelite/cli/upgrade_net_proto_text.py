"""`caffelite upgrade_net_proto_text`: an old prototxt in today's form."""

import argparse

from google.protobuf import text_format

from ..process.files import write_file
from ..proto.text import Prototxt, read_prototxt
from ..proto.upgrade import upgrade
from .flags import Parser


def configure(parser: Parser) -> None:
    parser.add_argument("old", help="the file to read")
    parser.add_argument("new", help="the file to write")


def bring_up_to_date(prototxt: Prototxt) -> None:
    upgrade(prototxt)
    for layer in prototxt.net.layer:
        # Old nets give BatchNorm's three statistics a `param` block each, and no solver may touch those.
        for spec in layer.param if layer.type == "BatchNorm" and len(layer.param) == 3 else ():
            spec.lr_mult = spec.decay_mult = 0


def run(options: argparse.Namespace) -> None:
    prototxt = read_prototxt(options.old)
    bring_up_to_date(prototxt)
    write_file(options.new, text_format.MessageToString(prototxt.net, as_utf8=True).encode())
