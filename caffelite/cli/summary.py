"""`caffelite summary`: a table of a net's layers."""

import argparse

from ..process.glog import command_log
from .flags import Parser
from .inspecting import add_model_arguments, load


def configure(parser: Parser) -> None:
    add_model_arguments(parser)


@command_log()
def run(options: argparse.Namespace) -> None:
    print(load(options, options.phase, needs_data=False).summary())
