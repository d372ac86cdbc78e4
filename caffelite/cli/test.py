"""`caffelite test`: the mean of each output over some batches, or a detector's mAP."""

import argparse

import numpy as np

from ..errors import logger
from ..process.glog import command_log
from ..solvers.average_precision import AP_VERSIONS
from ..solvers.scores import class_lines, output_lines, outputs, score, verdict_outputs
from .flags import Parser
from .options import accept_other_caffe_flags, add_net_flags, model, positive_count


def configure(parser: Parser) -> None:
    parser.flag("model", required=True, help="the net's prototxt")
    parser.flag("iterations", type=positive_count, default=50, help="how many batches; 50 by default")
    parser.flag("ap_version", choices=list(AP_VERSIONS), default="Integral", help="the kind of mAP, as in a solver")
    add_net_flags(parser, needs_weights=True)
    accept_other_caffe_flags(parser)


@command_log()
def run(options: argparse.Namespace) -> None:
    net = model(options)
    pooled = verdict_outputs(net)

    def log_batch(batch: int) -> None:
        for name, values in outputs(net).items():
            for value in np.ravel(values).tolist() if name not in pooled else ():
                logger.info("Batch %d, %s = %g", batch, name, value)

    logger.info("Running for %d iterations.", options.iterations)
    scores = score(net, options.iterations, log_batch, options.ap_version)
    logger.info("Loss: %g", scores.loss)
    for line in *class_lines(scores), *output_lines(net, scores.values):
        logger.info("%s", line)
