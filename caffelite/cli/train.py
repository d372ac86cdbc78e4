"""`caffelite train`: run a solver, on one process or under MPI."""

import argparse
from typing import Any

from tqdm import tqdm

from ..devices import cuda
from ..devices.mode import set_mode_gpu
from ..errors import EngineError, ModelError, logger
from ..proto.schema import enum_name
from ..solvers.parallel import mpi
from ..solvers.settings import read_solver
from ..solvers.solver import Solver
from . import launcher
from .flags import Parser
from .options import add_net_flags, choose_engines, gpus, start_log, use_device
from .signals import EFFECTS, Requests


def configure(parser: Parser) -> None:
    parser.flag("solver", required=True, help="the solver's prototxt")
    parser.flag("snapshot", default="", metavar="FILE", help="a .solverstate to resume from")
    parser.flag("sigint_effect", choices=list(EFFECTS), default="stop", help="stop by default, which snapshots too")
    parser.flag("sighup_effect", choices=list(EFFECTS), default="snapshot", help="snapshot by default")
    add_net_flags(parser)


def run(options: argparse.Namespace) -> int:
    if options.snapshot and options.weights:
        raise ModelError("give --snapshot to resume or --weights to fine-tune, not both")
    param, cards = read_solver(options.solver), gpus(options)
    if launcher.under_mpi():
        comm = mpi().COMM_WORLD
        with launcher.ending_the_job(comm):
            _train(options, param, cards, comm)
    elif len(cards) > 1:
        return launcher.start_ranks(len(cards), options)
    else:
        _train(options, param, cards, None)
    return 0


def _card(param: Any, cards: list[int], comm: Any) -> int | None:
    """The ranks on one machine take its cards in turn."""
    turn = 0 if comm is None else comm.Split_type(mpi().COMM_TYPE_SHARED).rank
    if cards or enum_name(param, "solver_mode") == "CPU":
        return cards[turn % len(cards)] if cards else None
    try:
        set_mode_gpu()
    except EngineError as reason:
        if comm is None or comm.rank == 0:
            logger.warning("solver_mode is GPU, but %s. Training on the CPU", reason)
        return None
    return param.device_id if param.HasField("device_id") else turn % cuda.device_count()


def _train(options: argparse.Namespace, param: Any, cards: list[int], comm: Any) -> None:
    follows = comm is not None and comm.rank > 0
    start_log(options, quiet=follows)
    with Requests(options.sigint_effect, options.sighup_effect, comm) as requests:
        use_device(_card(param, cards, comm))
        if options.level is not None:
            param.train_state.level = options.level
        param.train_state.stage.extend(options.stage)
        if options.snapshot or options.weights:
            param.weights[:] = options.weights
        solver = Solver.__new__(Solver)
        solver._start(param, options.solver, comm, options.precision, (), options.allow_python)
        choose_engines([solver.net, *solver.test_nets], [c for c in options.engine if _concerns(c, solver, follows)])
        if options.snapshot:
            logger.info("Resuming from %s", options.snapshot)
            solver.restore(options.snapshot)
        with tqdm(total=param.max_iter, initial=solver.iter, unit="iter", leave=False, disable=follows or None) as bar:

            def between_iterations() -> int:
                if bar.update(solver.iter - bar.n) and (solver.displays or not param.display):
                    bar.set_postfix_str(f"loss {solver.displays[-1].loss if param.display else solver.loss:.4g}", False)
                return requests.take()

            solver._requested = between_iterations
            logger.info("Starting Optimization")
            solver.solve()


def _concerns(choice: str, solver: Solver, follows: bool) -> bool:
    """Only rank 0 has the test nets."""
    return not follows or "=" not in choice or choice.rpartition("=")[0] in solver.net.layer_dict
