"""`caffelite prepare`: fill the cache of CPU kernels ahead of time, by running each model once."""

import argparse

from ..blob import blob_of
from ..checks.samples import sample
from ..engines.numba import levels, native
from ..engines.numba.base import floats
from ..engines.numba.transposing import transpose
from ..errors import EngineError, ModelError
from ..process.glog import command_log
from ..proto import caffe_pb2
from ..solvers.requests import Requests
from ..solvers.settings import read_solver
from .flags import Parser
from .inspecting import add_flags, set_shapes
from .options import choose_engines, model, serve_python_layers, start_log, use_device
from .train import make_solver


def configure(parser: Parser) -> None:
    parser.add_argument("models", metavar="MODEL", nargs="*", help="a net's prototxt")
    parser.flag("solver", action="append", default=[], help="a solver's prototxt, for its training; may be repeated")
    add_flags(parser)
    parser.epilog = f"For a cache that serves other machines, set {levels.VARIABLE} here and there: "
    parser.epilog += f"{', '.join(levels.LEVELS)}."


@command_log()
def run(options: argparse.Namespace) -> None:
    if not (options.models or options.solver):
        raise ModelError("name the prototxt of a net, or give --solver")
    if options.gpu:
        raise ModelError("--gpu does not apply: only the CPU's kernels are prepared")
    start_log(options)
    _require_kernels()
    transpose(floats(1), floats(1), 1, 1, 1)  # for reading any blob that is channels-last
    for path in options.models:
        options.model = path
        _run_net(options)
    for path in options.solver:
        _run_solver(path, options)
    _require_kernels()
    if unwritten := [path for path in native.files_used if not path.is_file()]:
        raise EngineError(f"{unwritten[0].parent}: cannot be written, so nothing was prepared")
    print(f"{len(native.files_used)} kernels are ready in {native.kernel_folder()}")


def _require_kernels() -> None:
    if reason := native.why_absent() or native.why_not_level():
        raise EngineError(f"kernels cannot be prepared here: {reason}")


def _run_net(options: argparse.Namespace) -> None:
    keep: list[str] = []
    for _ in range(2):  # with no blob kept and then with all, since layers are fused only between those that are not
        net = model(options, caffe_pb2.Phase.Value(options.phase), keep=keep)
        keep = list(net.blobs)
        set_shapes(net, options)
        for value in (top for node in net.graph.nodes if node.traits.role == "input" for top in node.top):
            blob_of(value).data[...] = sample(net.graph, value, value.shape)
        net.forward_pass()
        if options.phase == "TRAIN":
            net.backward_pass()


def _run_solver(path: str, options: argparse.Namespace) -> None:
    """One step and one batch of each test, with no snapshot."""
    serve_python_layers(options)
    use_device(None)
    param = read_solver(path, options.allow_python)
    param.snapshot, param.snapshot_after_train, param.test_initialization = 0, False, True
    param.test_iter[:] = [1] * len(param.test_iter)
    solver = make_solver(options, param, path, None, Requests())
    choose_engines([solver.net, *solver.test_nets], options.engine)
    solver.step(1)
