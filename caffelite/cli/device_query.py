"""`caffelite device_query`: what was found, and what to install for the rest."""

import argparse
import platform
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, version

from ..devices import cuda, libraries
from ..devices.cores import thread_count
from ..engines import CPU_ENGINES, ENGINES, Registry
from ..errors import EngineError
from .flags import Parser


def configure(parser: Parser) -> None:
    parser.flag("gpu", type=int, metavar="N", help="show this GPU only, and fail if it is unusable")


def run(options: argparse.Namespace) -> None:
    index = options.gpu

    def gpus() -> str:
        chips = {at: cuda.describe(at) for at in (range(cuda.device_count()) if index is None else [index])}
        return "\n         ".join(
            f"{at}: {chip.name}, compute capability {chip.capability[0]}.{chip.capability[1]}, "
            f"{chip.multiprocessors} multiprocessors, {chip.memory / 2**30:.0f} GiB"
            for at, chip in chips.items()
        )

    queries: dict[str, Callable[[], str]] = {
        "CPU": lambda: f"{platform.machine()}, {thread_count()} threads",
        "NumPy": lambda: version("numpy"),
        "Numba": lambda: version("numba"),
        "CuPy": lambda: cuda.cupy().__version__,
        "cuDNN": libraries.cudnn_version,
        "cuBLAS": libraries.cublas_version,
        "GPU": gpus,
    }
    problem = None
    for name, query in queries.items():
        try:
            print(f"{name:8} {query()}")
        except PackageNotFoundError:
            print(f"{name:8} not found")
        except EngineError as error:
            print(f"{name:8} not found")
            problem = problem or (None if name == "cuDNN" else error)
    try:
        no_cudnn = "" if problem else libraries.why_no_cudnn()
    except EngineError as error:
        problem, no_cudnn = error, ""
    absent = {"CUDNN": no_cudnn, "NUMBA": Registry.engines["NUMBA"].why_absent()}
    engines = [name for name in (CPU_ENGINES if problem else ENGINES) if not absent.get(name)]
    print(f"{'Engines':8} {', '.join(engines)}")
    if problem and index is not None:
        raise problem
    if problem:
        print(f"\nThe GPU engines cannot run: {problem}")
