"""`caffelite upgrade_solver_proto_text`: an old solver file in today's form."""

import argparse

from ..process.files import write_file
from ..proto.text import as_text
from ..solvers.settings import read_solver
from .upgrade_net_proto_text import configure as configure


def run(options: argparse.Namespace) -> None:
    write_file(options.new, as_text(read_solver(options.old, options.allow_python)).encode())
