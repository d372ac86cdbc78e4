"""pycaffe's extension module, for scripts that reach into it. Its other names are the package's own."""

import importlib
from typing import Any

from .blob import BlobVec as BlobVec
from .proto import caffe_pb2

LayerParameter, SolverParameter = caffe_pb2.LayerParameter, caffe_pb2.SolverParameter

# Where pycaffe wraps a C++ vector, we return these.
BoolVec = DtypeVec = LayerVec = NetVec = RawBlobVec = StringVec = list
IntVec: type = tuple


def exported(name: str, module: str) -> Any:
    package = importlib.import_module(__package__)
    if name not in (*package.__all__, "__version__"):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return getattr(package, name)


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return [*importlib.import_module(__package__).__all__, *(own for own in globals() if own.endswith("Vec"))]
    return exported(name, __name__)
