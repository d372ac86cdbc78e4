"""The `caffelite` command. Its flags are public; this package is not.

Each command is the module of its name, with `configure(parser)` and `run(options)`. It is imported only when used.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence

from .. import __version__
from ..errors import CaffeliteError, did_you_mean
from .flags import Parser

COMMANDS = {
    "train": "train or fine-tune a model",
    "test": "score a model",
    "time": "time each layer's passes",
    "summary": "list each layer's shapes, FLOPs, memory and engine",
    "draw": "draw a net, with its shapes and engines",
    "draw_samples": "draw what a data layer gives, with boxes or label maps",
    "compare": "time and check each layer on every engine",
    "export": "write a model as ONNX",
    "plot": "draw the loss and accuracy in a training log",
    "run": "run a pycaffe script, with `import caffe` giving caffelite",
    "convert_imageset": "make a database from a list of images",
    "convert_mnist_data": "make a database from IDX files",
    "convert_mnist_siamese_data": "make a database of random pairs from IDX files",
    "convert_cifar_data": "make databases from CIFAR-10's binary files",
    "compute_image_mean": "average a database's images",
    "convert_annoset": "make a database from pictures and their boxes",
    "create_label_map": "number the classes in a list of names",
    "get_image_size": "list the sizes of a test set's pictures",
    "extract_features": "save blobs of a net to databases",
    "upgrade_net_proto_text": "rewrite an old prototxt",
    "upgrade_net_proto_binary": "rewrite an old weight file",
    "upgrade_solver_proto_text": "rewrite an old solver file",
    "device_query": "show the processors and libraries found",
    "demo": "train a small net, then time softmax on each engine",
}


def _main_parser() -> Parser:
    width = max(map(len, COMMANDS))
    parser = Parser(
        prog="caffelite",
        usage="caffelite [--version] COMMAND ...",
        description="Caffe's layer engine in Python.",
        epilog="commands:\n" + "\n".join(f"  {name:{width}}  {summary}" for name, summary in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.flag("version", action="version", version=f"caffelite version {__version__}")
    return parser


def _command_parser(name: str) -> Parser:
    parser = Parser(prog=f"caffelite {name}", description=COMMANDS[name])
    importlib.import_module(f"{__name__}.{name}").configure(parser)
    return parser


def _split_off_command(arguments: list[str]) -> tuple[str, list[str]]:
    """As in Caffe, flags may come before the command, and their values may be commands' names: `-phase test time`."""
    found = [at for at, word in enumerate(arguments) if word in COMMANDS and (at == 0 or arguments[0].startswith("-"))]
    if found:
        free = (at for at in found if at == 0 or not _command_parser(arguments[at]).awaits_value(arguments[at - 1]))
        at = next(free, found[0])
        return arguments[at], arguments[:at] + arguments[at + 1 :]
    parser = _main_parser()
    if arguments and not arguments[0].startswith("-"):
        parser.error(f"there is no command {arguments[0]!r}{did_you_mean(arguments[0], COMMANDS)}")
    parser.parse(arguments)
    parser.error("name a command; --help lists them")


def main(arguments: Sequence[str] | None = None) -> int:
    name, rest = _split_off_command(list(sys.argv[1:] if arguments is None else arguments))
    command, parser = importlib.import_module(f"{__name__}.{name}"), _command_parser(name)
    # What follows a script's name is the script's own.
    options = parser.parse_args(rest) if name == "run" else parser.parse(rest)
    options.arguments = [name, *rest]
    try:
        return command.run(options) or 0
    except CaffeliteError as error:
        print(f"caffelite: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
