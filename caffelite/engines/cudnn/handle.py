"""What the cuDNN kernels share."""

import functools

from ...devices import cuda
from ...devices.libraries import Resource, cudnn

DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 9}


@functools.cache
def handle() -> Resource:
    cuda.activate()
    return Resource(cudnn().cudnnCreate, cudnn().cudnnDestroy)


def handle_on_stream() -> Resource:
    """The handle, set to queue on the current stream."""
    cudnn().cudnnSetStream(handle(), cuda.stream())
    return handle()
