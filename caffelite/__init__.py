"""Caffe's layer engine in Python, with an engine per layer.

The public API is the names in `__all__`, and those in the `__all__` of each module among them. So is `caffelite.torch`,
which needs PyTorch. Other submodules are internal and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from . import _caffe, classifier, coord_map, detector, extend, io, layers, net_spec, proto, pycaffe  # noqa: F401
from .blob import Blob
from .checks.gradient_check import check_gradients
from .classifier import Classifier
from .detector import Detector
from .devices.cores import set_num_threads
from .devices.mode import set_device, set_mode_cpu, set_mode_gpu, synchronize
from .errors import CaffeliteError, DataError, EngineError, GradientError, ModelError
from .layer import Layer, layer_type_list, register_layer
from .net import TEST, TRAIN, Net
from .net_spec import NetSpec, params, to_proto
from .process.alias import install_as_caffe
from .process.glog import init_log, log
from .process.randomness import set_random_seed
from .process.ranks import set_solver_count, set_solver_rank, solver_count, solver_rank
from .pycaffe import Timer, set_phase_test, set_phase_train

if TYPE_CHECKING:
    from .export import export_onnx
    from .solvers.parallel import NCCL, has_nccl, set_multiprocess
    from .solvers.sgd import SGD
    from .solvers.solver import (
        AdaDeltaSolver,
        AdaGradSolver,
        AdamSolver,
        NesterovSolver,
        RMSPropSolver,
        SGDSolver,
        Solver,
        get_solver,
    )

__version__ = "0.1.0"

__all__ = [
    "NCCL",
    "SGD",
    "TEST",
    "TRAIN",
    "AdaDeltaSolver",
    "AdaGradSolver",
    "AdamSolver",
    "Blob",
    "CaffeliteError",
    "Classifier",
    "DataError",
    "Detector",
    "EngineError",
    "GradientError",
    "Layer",
    "ModelError",
    "NesterovSolver",
    "Net",
    "NetSpec",
    "RMSPropSolver",
    "SGDSolver",
    "Solver",
    "Timer",
    "check_gradients",
    "classifier",
    "coord_map",
    "detector",
    "dnn",
    "draw",
    "export_onnx",
    "extend",
    "get_solver",
    "has_nccl",
    "init_log",
    "install_as_caffe",
    "io",
    "layer_type_list",
    "layers",
    "log",
    "net_spec",
    "params",
    "proto",
    "pycaffe",
    "register_layer",
    "set_device",
    "set_mode_cpu",
    "set_mode_gpu",
    "set_multiprocess",
    "set_num_threads",
    "set_phase_test",
    "set_phase_train",
    "set_random_seed",
    "set_solver_count",
    "set_solver_rank",
    "solver_count",
    "solver_rank",
    "synchronize",
    "to_proto",
]

# Loaded on first use, so that a program that only runs a net starts sooner.
_LAZY = {
    "export_onnx": "export",
    "SGD": "solvers.sgd",
    **dict.fromkeys(["NCCL", "has_nccl", "set_multiprocess"], "solvers.parallel"),
    **{name: "solvers.solver" for name in __all__ if name.endswith("Solver") or name == "get_solver"},
}


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})


def __getattr__(name: str) -> Any:
    if name in ("dnn", "draw", "torch"):  # few programs need them; draw loads pydot, and torch needs PyTorch
        return importlib.import_module(f"{__name__}.{name}")
    if name in _LAZY:
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
