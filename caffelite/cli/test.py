"""`caffelite test`: the mean of each output over some batches."""

import argparse

import numpy as np

from ..errors import logger
from ..process.glog import command_log
from ..solvers.scores import output_lines, outputs, score
from .flags import Parser
from .options import accept_other_caffe_flags, add_net_flags, model, positive_count


def configure(parser: Parser) -> None:
    parser.flag("model", required=True, help="the net's prototxt")
    parser.flag("iterations", type=positive_count, default=50, help="how many batches; 50 by default")
    add_net_flags(parser, needs_weights=True)
    accept_other_caffe_flags(parser)


@command_log()
def run(options: argparse.Namespace) -> None:
    net = model(options)

    def log_batch(batch: int) -> None:
        for name, values in outputs(net).items():
            for value in np.ravel(values).tolist():
                logger.info("Batch %d, %s = %g", batch, name, value)

    logger.info("Running for %d iterations.", options.iterations)
    loss, means = score(net, options.iterations, log_batch)
    logger.info("Loss: %g", loss)
    for line in output_lines(net, means):
        logger.info("%s", line)
