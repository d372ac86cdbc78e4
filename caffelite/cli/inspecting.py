"""What the commands that take MODEL as an argument share."""

import argparse
from pathlib import Path

from ..errors import ModelError
from ..net import Net
from ..proto import caffe_pb2
from ..proto.text import read_prototxt
from ..proto.upgrade import upgrade
from .flags import Parser
from .options import add_net_flags, model, positive_count, serve_python_layers
from .stand_ins import stand_in, written_layers


def _named_shape(text: str) -> tuple[str, list[int]]:
    name, _, sizes = text.rpartition("=")
    return name, [positive_count(size.strip()) for size in sizes.replace("x", ",").split(",")]


def add_shape_flag(parser: Parser) -> None:
    words = "the shape of an input, by default the first; may be repeated"
    parser.flag("shape", type=_named_shape, action="append", default=[], metavar="[INPUT=]N,C,H,W", help=words)


def add_flags(parser: Parser, phases: tuple[str, ...] = ("TEST", "TRAIN")) -> None:
    parser.flag("phase", type=str.upper, choices=phases, default=phases[0], help=f"{phases[0]} by default")
    add_shape_flag(parser)
    add_net_flags(parser)
    parser.set_defaults(minloglevel=1, weights_file=None)


def add_model_arguments(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the net's prototxt")
    parser.add_argument("weights_file", metavar="WEIGHTS", nargs="?", help="its weights")
    add_flags(parser)


def set_shapes(net: Net, options: argparse.Namespace) -> None:
    for name, shape in options.shape:
        if not net.inputs or (name and name not in net.inputs):
            raise ModelError(f"--shape: the net has no input {name!r}; its inputs are {net.inputs}")
        net.blobs[name or net.inputs[0]].reshape(shape)
    if options.shape:
        net.reshape()


def load(options: argparse.Namespace, phase: str, needs_data: bool = True) -> Net:
    """Unless it `needs_data`, a data layer is left unopened if `--shape` is for one of its tops."""
    if options.weights_file:
        options.weights, options.weights_file = [*options.weights, options.weights_file], None
    number, prototxt = caffe_pb2.Phase.Value(phase), None
    if options.shape and not needs_data:
        serve_python_layers(options)
        upgrade(prototxt := read_prototxt(options.model, options.allow_python))
        shapes = stand_in(written_layers(prototxt, options, number), options.shape)
        options = argparse.Namespace(**vars(options) | {"shape": shapes})
    net = model(options, number, prototxt)
    set_shapes(net, options)
    return net


def refuse_to_overwrite(target: str, *sources: str) -> None:
    for source in sources:
        if Path(target).exists() and Path(source).exists() and Path(target).samefile(source):
            raise ModelError(f"{target}: is one of the files being read; name another file to write")
