"""`caffelite upgrade_net_proto_text`: an old prototxt in today's form."""

import argparse

from ..process.files import write_file
from ..proto.text import Prototxt, as_text, read_prototxt
from ..proto.upgrade import upgrade
from .flags import Parser


def configure(parser: Parser) -> None:
    parser.add_argument("old", help="the file to read")
    parser.add_argument("new", help="the file to write")
    parser.switch("allow_python", "--noallow_python loads no plugins", default=True)


def bring_up_to_date(prototxt: Prototxt) -> None:
    upgrade(prototxt)
    for layer in prototxt.net.layer:
        # Old nets give BatchNorm's three statistics a `param` block each, and no solver may touch those.
        for spec in layer.param if layer.type == "BatchNorm" and len(layer.param) == 3 else ():
            spec.lr_mult = spec.decay_mult = 0


def run(options: argparse.Namespace) -> None:
    prototxt = read_prototxt(options.old, options.allow_python)
    bring_up_to_date(prototxt)
    write_file(options.new, as_text(prototxt.net).encode())
