"""`caffelite time`: Caffe's timing lines in the log, and a table with engines on standard output."""

import argparse

from ..errors import logger
from ..process.glog import command_log
from ..proto import caffe_pb2
from .flags import Parser
from .options import accept_other_caffe_flags, add_net_flags, model, positive_count


def configure(parser: Parser) -> None:
    parser.flag("model", required=True, help="the net's prototxt")
    parser.flag("iterations", type=positive_count, default=50, help="how many passes; 50 by default")
    parser.flag("phase", type=str.upper, choices=["TRAIN", "TEST"], default="TRAIN", help="TRAIN by default")
    add_net_flags(parser)
    accept_other_caffe_flags(parser)


@command_log()
def run(options: argparse.Namespace) -> None:
    net = model(options, caffe_pb2.Phase.Value(options.phase))
    logger.info("*** Benchmark begins ***")
    logger.info("Testing for %d iterations.", options.iterations)
    profile = net.profile(options.iterations)
    logger.info("Average time per layer: ")
    for layer in profile.layers:
        logger.info("%10s\tforward: %g ms.", layer.name, layer.forward_ms)
        logger.info("%10s\tbackward: %g ms.", layer.name, layer.backward_ms)
    both = profile.forward_ms + profile.backward_ms
    logger.info("Average Forward pass: %g ms.", profile.forward_ms)
    logger.info("Average Backward pass: %g ms.", profile.backward_ms)
    logger.info("Average Forward-Backward: %g ms.", both)
    logger.info("Total Time: %g ms.", both * options.iterations)
    logger.info("*** Benchmark ends ***")
    print(profile)
