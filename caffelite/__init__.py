"""Caffe's layer engine in Python, with an engine per layer.

The names in `__all__` are the public API, with `proto.caffe_pb2`. Every submodule is internal and may change.
"""

from . import proto
from .blob import Blob
from .devices.mode import set_device, set_mode_cpu, set_mode_gpu, synchronize
from .errors import CaffeliteError, DataError, EngineError, GradientError, ModelError
from .fillers import set_random_seed
from .glog import init_log, log
from .gradient_check import check_gradients
from .layer import Layer, layer_type_list, register_layer
from .net import TEST, TRAIN, Net
from .ranks import set_solver_count, set_solver_rank, solver_count, solver_rank
from .solvers.sgd import SGD

__version__ = "0.1.0"

__all__ = [
    "SGD",
    "TEST",
    "TRAIN",
    "Blob",
    "CaffeliteError",
    "DataError",
    "EngineError",
    "GradientError",
    "Layer",
    "ModelError",
    "Net",
    "check_gradients",
    "init_log",
    "layer_type_list",
    "log",
    "proto",
    "register_layer",
    "set_device",
    "set_mode_cpu",
    "set_mode_gpu",
    "set_random_seed",
    "set_solver_count",
    "set_solver_rank",
    "solver_count",
    "solver_rank",
    "synchronize",
]
