"""The `caffelite` command. Its flags are public; this package is not."""

import argparse
import sys
from collections.abc import Sequence

from .. import __version__
from ..errors import CaffeliteError
from .demo import demo
from .device_query import device_query


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="caffelite", description="Caffe's layer engine in Python.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"caffelite version {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser(
        "demo", help="train a small net, then time softmax on each engine", allow_abbrev=False
    )
    command.add_argument("--cpu", action="store_true", help="stay on the CPU even if there is a GPU")
    command = commands.add_parser("device_query", help="show the processors and libraries found", allow_abbrev=False)
    command.add_argument("-gpu", "--gpu", type=int, metavar="N", help="show this GPU only, and fail if it is unusable")
    options = parser.parse_args(arguments)
    try:
        if options.command == "demo":
            demo(allow_gpu=not options.cpu)
        else:
            device_query(options.gpu)
    except CaffeliteError as error:
        print(f"caffelite: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
