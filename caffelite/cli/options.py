"""The flags that the commands which run a net share."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any

from ..devices import cuda
from ..devices.formats import PRECISIONS
from ..devices.mode import set_device, set_mode_cpu, set_mode_gpu
from ..engines import spelt_engine
from ..errors import ModelError, did_you_mean, logger
from ..net import Net, build_net
from ..net.recipe import Options
from ..process.alias import install_as_caffe
from ..process.glog import copy_log_to, init_log
from ..proto import caffe_pb2
from ..proto.text import Prototxt, read_prototxt
from ..solvers.nets import load_weights
from .flags import Parser

# Caffe's train, test and time each accept the flags of the others.
_CAFFE_FLAGS = "solver", "snapshot", "model", "phase", "iterations", "sigint_effect", "sighup_effect"


def commas(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _some_files(text: str) -> list[str]:
    if not commas(text):
        raise argparse.ArgumentTypeError("must name a file")
    return commas(text)


def add_net_flags(parser: Parser, needs_weights: bool = False) -> None:
    parser.flag("gpu", default="", metavar="N[,N]|all", help="the GPUs to use")
    files = _some_files if needs_weights else commas
    parser.flag(
        "weights", type=files, default=[], required=needs_weights, metavar="FILE[,FILE]", help="weights to load"
    )
    parser.flag("level", type=int, help="the net's level")
    parser.flag("stage", type=commas, default=[], metavar="A[,B]", help="the net's stages")
    parser.flag(
        "engine",
        action="append",
        default=[],
        metavar="[LAYER=]ENGINE",
        help="for one layer, or wherever it can run; may be repeated",
    )
    parser.flag("precision", type=str.lower, choices=list(PRECISIONS), help="by default the prototxt's, or fp32")
    parser.switch("allow_python", "--noallow_python refuses Python layers and plugins", default=True)
    folder = os.environ.get("GLOG_log_dir")  # noqa: SIM112
    parser.flag("log_dir", default=folder, metavar="FOLDER", help="also add the log to caffe.INFO there")
    parser.flag("minloglevel", type=int, metavar="N", help="1 hides progress, and 2 notices too")
    for name in "logtostderr", "alsologtostderr", "colorlogtostderr":  # glog's; the log goes there anyway
        parser.switch(name, argparse.SUPPRESS)


def accept_other_caffe_flags(parser: Parser) -> None:
    for name in set(_CAFFE_FLAGS) - parser.flags:
        parser.flag(name, dest="unused", action="append", type=f"--{name}={{}}".format, help=argparse.SUPPRESS)


def start_log(options: argparse.Namespace, quiet: bool = False) -> None:
    init_log(2 if quiet else options.minloglevel)
    if options.log_dir and not quiet:
        copy_log_to(os.path.join(options.log_dir, "caffe.INFO"))
    for flag in getattr(options, "unused", None) or ():
        logger.warning("%s has no effect on this command, as in Caffe", flag)


def serve_python_layers(options: argparse.Namespace) -> None:
    """Their modules begin with `import caffe`."""
    if options.allow_python and "caffe" not in sys.modules:
        install_as_caffe()


def gpus(options: argparse.Namespace) -> list[int]:
    if options.gpu == "all":
        return list(range(cuda.device_count()))
    if not all(item.isdecimal() for item in commas(options.gpu)):
        raise ModelError(f"--gpu is {options.gpu!r}; give numbers such as 0 or 0,1, or `all`")
    return [int(item) for item in commas(options.gpu)]


def use_device(index: int | None) -> None:
    if index is None:
        set_mode_cpu()
        logger.info("Use CPU.")
        return
    set_device(index)
    set_mode_gpu()
    logger.info("Using GPU %d: %s", index, cuda.chip().name)


def choose_engines(nets: Sequence[Net], choices: Sequence[str]) -> None:
    """An engine for every layer is a preference, as in a prototxt. One for a named layer is strict."""
    for layer, _, engine in sorted((choice.rpartition("=") for choice in choices), key=lambda parts: bool(parts[1])):
        engine, having = (
            spelt_engine(engine, nets[0].plan.graph.allow_python),
            [net for net in nets if layer in net.layer_dict],
        )
        if layer and not having:
            raise ModelError(f"--engine: the net has no layer {layer!r}{did_you_mean(layer, nets[0].layer_dict)}")
        for net in having if layer else nets:
            if layer:
                net.set_engine(layer, engine)
            else:
                net.plan.prefer(engine)


def model(options: argparse.Namespace, phase: int = caffe_pb2.TEST, edited: Prototxt | None = None, **more: Any) -> Net:
    """For the commands that take `--model`, and use one device. `edited` takes the place of that file."""
    start_log(options)
    serve_python_layers(options)
    use_device(next(iter(gpus(options)), None))
    settings = {"precision": options.precision, "allow_python": options.allow_python, "keep": ()} | more
    prototxt = edited or read_prototxt(options.model, options.allow_python)
    net = build_net(prototxt, Options(phase, options.level, options.stage, **settings))
    load_weights([net], options.weights)
    choose_engines([net], options.engine)
    return net


def positive_count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)
