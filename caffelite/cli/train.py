"""`caffelite train`: run a solver, on one process or under MPI."""

import argparse
import contextlib
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from ..devices import cuda
from ..devices.mode import gpu_mode, set_mode_gpu
from ..errors import EngineError, ModelError, logger
from ..process.glog import command_log
from ..proto.schema import enum_name
from ..solvers.parallel import mpi
from ..solvers.records import CsvRecord, EventRecord
from ..solvers.requests import Requests
from ..solvers.settings import read_solver
from ..solvers.solver import Solver, solver_for_command
from . import launcher
from .flags import Parser
from .options import (
    accept_other_caffe_flags,
    add_net_flags,
    choose_engines,
    gpus,
    serve_python_layers,
    start_log,
    use_device,
)
from .signals import EFFECTS, listening


def configure(parser: Parser) -> None:
    parser.flag("solver", required=True, help="the solver's prototxt")
    parser.flag("snapshot", default="", metavar="FILE", help="a .solverstate to resume from")
    parser.flag("sigint_effect", choices=list(EFFECTS), default="stop", help="stop by default, which snapshots too")
    parser.flag("sighup_effect", choices=list(EFFECTS), default="snapshot", help="snapshot by default")
    parser.flag("csv", default="", metavar="FILE", help="write each display and test result there")
    parser.flag("tensorboard", default="", metavar="FOLDER", help="the same as events; needs the tensorboard extra")
    add_net_flags(parser)
    accept_other_caffe_flags(parser)


def run(options: argparse.Namespace) -> int:
    if options.snapshot and options.weights:
        raise ModelError("give --snapshot to resume or --weights to fine-tune, not both")
    with listening(options.sigint_effect, options.sighup_effect) as requests:
        param, cards = read_solver(options.solver, options.allow_python), gpus(options)
        if launcher.under_mpi():
            with launcher.as_rank(requests) as comm:
                _train(options, param, cards, requests, comm)
        elif len(cards) > 1:
            if max(cards) >= cuda.device_count():
                raise EngineError(f"--gpu names GPU {max(cards)}, but the last one here is {cuda.device_count() - 1}")
            launcher.warn_of_unjoined_tasks()
            return launcher.start_ranks(len(cards), options.arguments, requests)
        else:
            _train(options, param, cards, requests, None)
    return 0


def _card(param: Any, cards: list[int], comm: Any) -> int | None:
    """The ranks on one machine take its cards in turn."""
    machine = None if comm is None else comm.Split_type(mpi().COMM_TYPE_SHARED)
    turn, sharers = (0, 1) if machine is None else (machine.rank, machine.size)
    if cards or enum_name(param, "solver_mode") == "CPU":
        return cards[turn % len(cards)] if cards else None
    try:
        set_mode_gpu()
    except EngineError as reason:
        if comm is None or comm.rank == 0:
            logger.warning("solver_mode is GPU, but %s. Training on the CPU", reason)
        return None
    if param.HasField("device_id"):
        if sharers == 1:
            return param.device_id
        logger.warning("device_id is ignored: this machine's %d ranks take its GPUs in turn, or --gpu's", sharers)
    return turn % cuda.device_count()


def make_solver(options: argparse.Namespace, param: Any, path: str, comm: Any, requests: Requests) -> Solver:
    """With the flags that its nets take, apart from --engine."""
    if options.level is not None:
        param.train_state.level = options.level
    param.train_state.stage.extend(options.stage)
    for_nets = {"precision": options.precision, "allow_python": options.allow_python}
    return solver_for_command(param, path, comm, requests, **for_nets)


@command_log()
def _train(options: argparse.Namespace, param: Any, cards: list[int], requests: Requests, comm: Any) -> None:
    follows = comm is not None and comm.rank > 0
    start_log(options, quiet=follows)
    if comm is None:
        launcher.warn_of_unjoined_tasks()
    serve_python_layers(options)
    use_device(_card(param, cards, comm))
    if options.snapshot or options.weights:
        param.weights[:] = options.weights
    solver = make_solver(options, param, options.solver, comm, requests)
    choose_engines([solver.net, *solver.test_nets], [c for c in options.engine if _concerns(c, solver, follows)])
    if options.snapshot:
        logger.info("Resuming from %s", options.snapshot)
        solver.restore(options.snapshot)
    with contextlib.ExitStack() as stack:
        for kind, path in () if follows else ((EventRecord, options.tensorboard), (CsvRecord, options.csv)):
            if path:
                record = stack.enter_context(contextlib.closing(kind(path, solver.iter)))
                solver.after_display(record.display)
                solver.after_test(record.test)
        logger.info("Starting Optimization")
        if not follows:
            stack.enter_context(_progress_bar(solver, requests))
        solver.solve()


@contextlib.contextmanager
def _progress_bar(solver: Solver, requests: Requests) -> Iterator[None]:
    width = launcher.terminal_width()
    shape = {"ncols": width, "nrows": 2, "disable": False} if width else {"dynamic_ncols": True, "disable": None}
    with tqdm(
        total=solver.param.max_iter, initial=solver.iter, unit="iter", leave=False, smoothing=0.05, **shape
    ) as bar:

        def advance() -> None:
            if not bar.update(solver.iter - bar.n):
                return
            if not (gpu_mode() and solver.param.display):
                bar.set_postfix_str(f"loss {solver.loss:.4g}")
            elif solver.displays:  # between displays nothing waits for the GPU
                bar.set_postfix_str(f"loss {solver.displays[-1].loss:.4g}")

        requests.on_take = advance
        yield


def _concerns(choice: str, solver: Solver, follows: bool) -> bool:
    """Only rank 0 has the test nets."""
    return not follows or "=" not in choice or choice.rpartition("=")[0] in solver.net.layer_dict
