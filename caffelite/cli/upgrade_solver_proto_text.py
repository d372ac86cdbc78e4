"""`caffelite upgrade_solver_proto_text`: an old solver file in today's form."""

import argparse

from google.protobuf import text_format

from ..process.files import write_file
from ..solvers.settings import read_solver
from .upgrade_net_proto_text import configure as configure


def run(options: argparse.Namespace) -> None:
    write_file(options.new, text_format.MessageToString(read_solver(options.old), as_utf8=True).encode())
