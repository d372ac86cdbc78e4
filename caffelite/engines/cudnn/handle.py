"""What the cuDNN kernels share."""

import functools
import math

from ...devices import cuda
from ...devices.formats import Element, Shape
from ...devices.libraries import Resource, cudnn
from ..kernel import Unsupported

DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 9}
MOST_ELEMENTS = 2**31 - 1  # of one descriptor


@functools.cache
def handle() -> Resource:
    cuda.activate()
    return Resource(cudnn().cudnnCreate, cudnn().cudnnDestroy)


def handle_on_stream() -> Resource:
    """The handle, set to queue on the current stream."""
    cudnn().cudnnSetStream(handle(), cuda.stream())
    return handle()


def tensor_4d(element: Element, shape: Shape, channels_last: bool = False) -> Resource:
    """A descriptor for the calls outside the graph API."""
    if math.prod(shape) > MOST_ELEMENTS:
        raise Unsupported(f"a blob has more than {MOST_ELEMENTS} elements")
    descriptor = Resource(cudnn().cudnnCreateTensorDescriptor, cudnn().cudnnDestroyTensorDescriptor)
    cudnn().cudnnSetTensor4dDescriptor(descriptor, channels_last, DATA_TYPES[element.name], *shape)
    return descriptor
