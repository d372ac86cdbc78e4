"""Adding layers, kernels and engines. docs/extending.md says which of their members you may rely on."""

from .engines import register_engine, register_kernel
from .engines.kernel import Kernel, Setting, Unsupported
from .layer import register_layer
from .layers.base import ArrayLayer, Traits
from .ops import Op

__all__ = [
    "ArrayLayer",
    "Kernel",
    "Op",
    "Setting",
    "Traits",
    "Unsupported",
    "register_engine",
    "register_kernel",
    "register_layer",
]
