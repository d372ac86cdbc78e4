"""`caffelite run script.py ...`: as `python script.py ...`, but `import caffe` gives caffelite."""

import argparse
import builtins
import multiprocessing
import operator
import os
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from ..devices import cuda, mode
from ..errors import EngineError, logger
from ..net import Net
from ..process.alias import install_as_caffe, repeat_in_children
from .flags import Parser

_told_of_no_gpu = False


def configure(parser: Parser) -> None:
    parser.usage = "caffelite run SCRIPT [ARGUMENT ...]"
    # One list, because argparse would take a `--` that follows a positional of its own.
    parser.add_argument("argv", nargs=argparse.REMAINDER, metavar="SCRIPT", help="a Python file, and its arguments")
    parser.set_defaults(parser=parser)


def run(options: argparse.Namespace) -> int:
    argv = options.argv[1:] if options.argv[:1] == ["--"] else options.argv
    if not argv:
        options.parser.error("name a script")
    path = Path(argv[0]).absolute()
    try:
        source = path.read_bytes()
    except OSError as error:
        print(f"caffelite: {argv[0]}: cannot be read: {error.strerror}", file=sys.stderr)
        return 2  # as Python does

    install_as_caffe()
    _make_gpu_optional()
    if "forkserver" in multiprocessing.get_all_start_methods():
        multiprocessing.set_forkserver_preload([])  # the server would import the script before the alias exists
    sys.argv = argv
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    return _run_as_main(source, str(path))


def _make_gpu_optional() -> None:
    """Most scripts ask for the GPU whatever the machine. `_caffe` and `pycaffe` look these names up in the package."""
    optional: dict[str, Callable[..., None]] = {"set_mode_gpu": _set_mode_gpu, "set_device": _set_device}
    for name, function in optional.items():
        setattr(sys.modules["caffelite"], name, function)
        setattr(Net, name, staticmethod(function))
    repeat_in_children(_make_gpu_optional)


def _set_mode_gpu() -> None:
    try:
        mode.set_mode_gpu()
    except EngineError as reason:
        _stay_on_cpu(reason)


def _set_device(index: int) -> None:
    """Where there are GPUs, a wrong number is still an error."""
    index = operator.index(index)
    try:
        cuda.device_count()
    except EngineError as reason:
        _stay_on_cpu(reason)
    else:
        mode.set_device(index)


def _stay_on_cpu(reason: EngineError) -> None:
    global _told_of_no_gpu
    if not _told_of_no_gpu:
        _told_of_no_gpu = True
        logger.warning("The script asks for the GPU, but %s. Running on the CPU", reason)


def _run_as_main(source: bytes, path: str) -> int:
    """Unlike with `runpy`, the script stays `__main__` for its threads and exit handlers, and heads its tracebacks."""
    script = sys.modules["__main__"] = ModuleType("__main__")
    vars(script).update(
        __file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path), __builtins__=builtins
    )
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(script))
    except SystemExit:
        raise
    except BaseException as error:
        frames = error.__traceback__.tb_next if error.__traceback__ else None
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0
